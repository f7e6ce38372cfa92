// What a socket says of its send queue, and of its latest traffic.
#include <linux/sockios.h>
#include <linux/tcp.h>

#include "../suite.h"

static int queued(int fd, int request) {
  int count;
  MUST(ioctl(fd, request, &count));
  return count;
}

static struct tcp_info info_of(int fd) {
  struct tcp_info info;
  MUST(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
  return info;
}

static void await_empty_queue(int fd) {
  for (int ms = 0; ms < PATIENCE_MS && queued(fd, SIOCOUTQ); ms++) usleep(1000);
  SHOW(queued(fd, SIOCOUTQ) + queued(fd, SIOCOUTQNSD) + info_of(fd).tcpi_notsent_bytes);
}

// Late acknowledgements and a hand-back both make room. So the counts are those of a socket that, after a pause, still
// refuses the send that follows them.
static void show_full_queue(struct pair p, int least) {
  static const char block[16 * KIB];
  int sent = 0, before, unacknowledged, unsent, unsent_by_info;
  do {
    usleep(2 * BRIEF_MS * 1000);
    before = sent;
    unacknowledged = queued(p.a, SIOCOUTQ);
    unsent = queued(p.a, SIOCOUTQNSD);
    unsent_by_info = info_of(p.a).tcpi_notsent_bytes;
    for (ssize_t count; (count = send(p.a, block, sizeof block, MSG_DONTWAIT)) > 0;) sent += count;
  } while (sent != before || sent == 0);
  SHOW(unacknowledged >= least && unacknowledged <= sent);
  SHOW(unsent >= least);
  SHOW(unsent_by_info >= least);
  drain(p.b, sent);
  await_empty_queue(p.a);
}

CASE(a_full_socket_has_bytes_in_its_send_queue) { show_full_queue(warm_pair(), 1); }

CASE(a_socket_is_full_once_it_has_notsent_lowat_bytes_unsent) {
  struct pair p = warm_pair();
  set_option(p.a, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 48 * KIB);
  show_full_queue(p, 16 * KIB);
  SHOW(get_option(p.a, IPPROTO_TCP, TCP_NOTSENT_LOWAT));
}

CASE(the_send_queue_empties_though_the_peer_reads_nothing) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "unread");
  await_empty_queue(p.a);
}

static long now_ms(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

// The kernel counts in ticks.
enum { PAUSE_MS = 300, TICK_MS = 20 };

CASE(tcp_info_tells_a_busy_connection_from_an_idle_one) {
  struct pair p = warm_pair();
  usleep(PAUSE_MS * 1000);
  long start = now_ms();
  deliver(p.a, p.b, "news");
  await_empty_queue(p.a);
  struct tcp_info sender = info_of(p.a), receiver = info_of(p.b);
  unsigned most = now_ms() - start + TICK_MS;
  SHOW(sender.tcpi_last_data_sent <= most);
  SHOW(sender.tcpi_last_ack_recv <= most);
  SHOW(receiver.tcpi_last_data_recv <= most);
  usleep(PAUSE_MS * 1000);
  // Each switch writes records on TCP, which the kernel takes for data.
  SHOW(settings.under_churn || info_of(p.a).tcpi_last_data_sent >= PAUSE_MS - TICK_MS);
  SHOW(settings.under_churn || info_of(p.b).tcpi_last_data_recv >= PAUSE_MS - TICK_MS);
}
