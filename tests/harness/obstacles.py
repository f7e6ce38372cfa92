"""What keeps a host from making lanes."""

RDMA_LIBRARIES = "/usr/lib/*/libibverbs.so.1.* /usr/lib/*/librdmacm.so.1.*"
BAD_RULES = "# The third line is wrong.\nuse both client * *:*\nuse both server * *:70000\n"
