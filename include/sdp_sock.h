/*
 * The Sockets Direct Protocol's address families, as libsdp named them.
 *
 * A stream socket of either family requires a lane, whatever the rules say. To port a program, put these lines after
 * its other includes, then preload libsidelane.so or link with -lsidelane:
 *
 *     #include <sdp_sock.h>
 *     #undef AF_INET
 *     #define AF_INET AF_INET_SDP
 */
#ifndef SDP_SOCK_H
#define SDP_SOCK_H

/* Linux gives these numbers to AF_IB and AF_MPLS. Sidelane claims them for SOCK_STREAM only. */
#ifndef AF_INET_SDP
#define AF_INET_SDP 27
#endif
#ifndef AF_INET6_SDP
#define AF_INET6_SDP 28
#endif

#ifndef PF_INET_SDP
#define PF_INET_SDP AF_INET_SDP
#endif
#ifndef PF_INET6_SDP
#define PF_INET6_SDP AF_INET6_SDP
#endif

/*
 * An int option at level SOL_TCP: the smallest write, in bytes, that goes by zcopy.
 * 0 turns zcopy off, and -1 restores the default.
 */
#ifndef SDP_ZCOPY_THRESH
#define SDP_ZCOPY_THRESH 80
#endif

#endif
