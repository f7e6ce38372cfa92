// Times 64-byte round trips through ZeroMQ, and prints their mean in microseconds: reqrep rep|req URL COUNT
#include <err.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

#define CHECK(call) if ((call) < 0) errx(1, "%s: %s", #call, zmq_strerror(zmq_errno()))

static void round_trip(void *socket, bool asks) {
  static char message[64];
  if (asks) CHECK(zmq_send(socket, message, sizeof message, 0));
  CHECK(zmq_recv(socket, message, sizeof message, 0));
  if (!asks) CHECK(zmq_send(socket, message, sizeof message, 0));
}

int main(int argc, char **argv) {
  if (argc != 4) errx(2, "usage: reqrep rep|req URL COUNT");
  bool asks = strcmp(argv[1], "req") == 0;
  long count = atol(argv[3]);
  void *context = zmq_ctx_new(), *socket = zmq_socket(context, asks ? ZMQ_REQ : ZMQ_REP);
  CHECK((asks ? zmq_connect : zmq_bind)(socket, argv[2]));
  round_trip(socket, asks);  // It waits for the connection.
  void *watch = zmq_stopwatch_start();
  for (long i = 0; i < count; i++) round_trip(socket, asks);
  printf("%f\n", (double)zmq_stopwatch_stop(watch) / count);
  CHECK(zmq_close(socket));
  CHECK(zmq_ctx_term(context));
}
