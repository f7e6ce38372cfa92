// A preload that gives Soft-RoCE a card's vendor. Its provider asks libibverbs for the attributes by this name.
#include <dlfcn.h>
#include <infiniband/verbs.h>

int ibv_cmd_query_device_any(void *context, void *input, struct ibv_device_attr_ex *attributes, size_t size,
                             void *answer, void *answer_size) {
  __typeof__(ibv_cmd_query_device_any) *real = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD), __func__);
  int error = real(context, input, attributes, size, answer, answer_size);
  attributes->orig_attr.vendor_id = 0x14e4;
  return error;
}
