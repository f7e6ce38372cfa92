/* Stands in for libsidelane.so, so that the command is tested apart from the lanes.
 * It moves nothing, and gives every socket the same report, with the lane that SIDELANE_LANE names. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int getsockopt(int fd, int level, int option, void *value, socklen_t *length)
{
    if (level != 0x534c || option != 1)
        return syscall(SYS_getsockopt, fd, level, option, value, length);
    const char *lane = getenv("SIDELANE_LANE");
    *length = snprintf(value, *length,
                       "{\"pid\":1,\"lane\":\"%s\",\"reason\":null,\"sent\":{\"tcp\":10,\"bcopy\":30,\"zcopy\":60},"
                       "\"received\":{\"tcp\":0,\"bcopy\":0,\"zcopy\":0}}\n",
                       lane ? lane : "auto");
    return 0;
}
