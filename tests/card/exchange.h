// The fabric's part of rdma_cm. An end is named by its channel's socket and its identifier's name.
#pragma once
#include "fabric.h"

extern struct fabric *fabric;

// Gives -1 if the channel is gone.
int socket_of_channel(uint32_t channel);
void tell(int socket, const struct note *note);

void handle_call(int socket, const struct note *note);
void end_calls_of(int socket);
