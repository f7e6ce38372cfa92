// Opens COUNT connections to an epoll echo server at once, has a byte echoed on each, and prints the microseconds.
//   burst ADDRESS PORT COUNT
#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define CHECK(call) ({ __auto_type result_ = (call); if (result_ < 0) err(1, "%s", #call); result_; })

int main(int argc, char **argv) {
  if (argc != 4) errx(2, "usage: burst ADDRESS PORT COUNT");
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[2])), .sin_addr = {inet_addr(argv[1])}};
  int count = atoi(argv[3]), *fds = calloc(count, sizeof *fds);
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (int i = 0; i < count; i++)
    CHECK(connect(fds[i] = CHECK(socket(AF_INET, SOCK_STREAM, 0)), (struct sockaddr *)&address, sizeof address));
  for (int i = 0; i < count; i++) CHECK(write(fds[i], "x", 1));
  for (int i = 0; i < count; i++)
    if (CHECK(read(fds[i], &(char){0}, 1)) != 1) errx(1, "the server has closed");
  clock_gettime(CLOCK_MONOTONIC, &end);
  printf("%f\n", (end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3);
}
