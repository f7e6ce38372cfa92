// Gives this host the enterprise id that two hosts must share before SMC uses RoCE v2 between them. It needs root.
#include <err.h>
#include <errno.h>
#include <linux/genetlink.h>
#include <linux/smc.h>
#include <string.h>
#include <sys/socket.h>

#define EID "SIDELANE-BENCH                  "

struct packet {
  struct nlmsghdr header;
  union {
    struct nlmsgerr answer;
    struct {
      struct genlmsghdr generic;
      struct nlattr attribute;
      char value[4096];
    };
  };
};

static struct packet request(int family, int command, int attribute, const char *text) {
  int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_GENERIC);
  size_t size = NLA_HDRLEN + strlen(text) + 1;
  size_t length = NLMSG_LENGTH(GENL_HDRLEN + NLA_ALIGN(size));
  struct packet packet = {.header = {length, family, NLM_F_REQUEST | NLM_F_ACK, 0, 0},
                          .generic = {command, 1, 0},
                          .attribute = {size, attribute}};
  strcpy(packet.value, text);
  if (send(fd, &packet, length, 0) < 0 || recv(fd, &packet, sizeof packet, 0) < 0) err(1, "netlink");
  errno = packet.header.nlmsg_type == NLMSG_ERROR ? -packet.answer.error : 0;
  if (errno && errno != EEXIST) err(1, "%s", text);
  return packet;
}

int main(void) {
  struct packet family = request(GENL_ID_CTRL, CTRL_CMD_GETFAMILY, CTRL_ATTR_FAMILY_NAME, SMC_GENL_FAMILY_NAME);
  struct nlattr *attribute = &family.attribute;
  while (attribute->nla_type != CTRL_ATTR_FAMILY_ID) attribute += NLA_ALIGN(attribute->nla_len) / sizeof *attribute;
  request(*(__u16 *)(attribute + 1), SMC_NETLINK_ADD_UEID, SMC_NLA_EID_TABLE_ENTRY, EID);
}
