// A preload that makes Soft-RoCE's port look like InfiniBand's. Its provider asks libibverbs for that by this name.
#include <dlfcn.h>
#include <infiniband/verbs.h>

int ibv_cmd_query_port(void *context, uint8_t port, struct ibv_port_attr *attributes, void *command, size_t size) {
  __typeof__(ibv_cmd_query_port) *real = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD), __func__);
  int error = real(context, port, attributes, command, size);
  attributes->link_layer = IBV_LINK_LAYER_INFINIBAND;
  return error;
}
