// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Steers the new TCP connections of functions to the agent. In the order in
// which a connection meets them:
//
//   on_connect   notes the socket's namespace
//   on_egress    decides, and holds the SYN while the agent dials
//   on_lookup    hands the SYN that the agent replays to the agent's listener
//   on_transmit  turns all later packets round, from their interface to lo

#include <stdbool.h>

#include <linux/errno.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/pkt_cls.h>

#include "classify.h"
#include "packet.h"
#include "steer.h"

#define AF_INET 2
#define SOCK_STREAM 1
#define LOOPBACK_IFINDEX 1
#define QUIC_PORT 443

// The verdicts of cgroup programs.
#define REFUSE 0
#define ALLOW 1

// The mark bit that routes a packet to the agent.
volatile const __u32 steer_mark;
// The namespace of this instance of on_lookup, which has no helper to ask.
volatile const __u64 lookup_netns;
// The answer of find_own_cgroup.
__u64 own_cgroup;

static __always_inline bool agent_alive(void)
{
	__u32 slot = 0;
	struct bpf_sock *sk = bpf_map_lookup_elem(&beacon, &slot);

	if (!sk)
		return false;
	bpf_sk_release(sk);
	return true;
}

static __always_inline void tally(const struct selection *selection, enum tally_kind kind)
{
	struct tally_key key = {.function = selection->function, .kind = kind};
	__u64 zero = 0, *count;

	bpf_map_update_elem(&tallies, &key, &zero, BPF_NOEXIST);
	count = bpf_map_lookup_elem(&tallies, &key);
	if (count)
		__sync_fetch_and_add(count, 1);
}

static __always_inline int on_connect(struct bpf_sock_addr *ctx, struct address dst)
{
	struct standing s = {};
	struct flow *flow;
	__u64 netns;

	if (ctx->type != SOCK_STREAM || !classify(NULL, false, &s))
		return ALLOW;

	// Only here can a refusal reach the caller at once.
	netns = bpf_get_netns_cookie(ctx);
	if (s.selection->flags & SELECTION_DENY && (!agent_alive() || !steerable(netns, dst)) &&
	    guarded(s.selection, dst, bpf_ntohs(ctx->user_port))) {
		tally(s.selection, TALLY_DENIED);
		bpf_set_retval(-ECONNREFUSED);
		return REFUSE;
	}

	flow = bpf_sk_storage_get(&flows, ctx->sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
	if (!flow) {
		bpf_set_retval(-ENOBUFS); // it would pass uncounted
		return REFUSE;
	}
	flow->netns = netns;
	return ALLOW;
}

SEC("cgroup/connect4")
int on_connect4(struct bpf_sock_addr *ctx)
{
	return on_connect(ctx, mapped(ctx->user_ip4));
}

SEC("cgroup/connect6")
int on_connect6(struct bpf_sock_addr *ctx)
{
	return on_connect(ctx, ADDRESS(ctx->user_ip6));
}

// Reports whether another container of the sender's pod listens at the address
// that was dialled.
static __always_inline bool to_sibling(struct __sk_buff *skb, const struct standing *s, struct tuple dialled)
{
	struct bpf_sock *sk, *full;
	bool sibling = false;

	if (!(s->selection->flags & SELECTION_CONTAINER) || skb->ifindex != LOOPBACK_IFINDEX)
		return false;
	dialled.sport = 0; // or an old connection in TIME-WAIT would hide the listener
	sk = receiver(skb, &dialled);
	if (!sk)
		return false;
	full = bpf_sk_fullsock(sk);
	if (full)
		sibling = bpf_sk_ancestor_cgroup_id(full, s->level - 1) == bpf_skb_ancestor_cgroup_id(skb, s->level - 1) &&
			  bpf_sk_ancestor_cgroup_id(full, s->level) != bpf_skb_ancestor_cgroup_id(skb, s->level);
	bpf_sk_release(sk);
	return sibling;
}

// Settles a function's SYN that cannot be brought to an agent.
static __always_inline int let_go(const struct selection *selection, enum tally_kind why)
{
	bool deny = selection->flags & SELECTION_DENY;

	tally(selection, deny ? TALLY_DENIED : why);
	return deny ? REFUSE : ALLOW;
}

static __always_inline bool link_local(struct address a)
{
	return (a.words[0] & bpf_htonl(0xffc00000)) == bpf_htonl(0xfe800000);
}

// Each SYN is judged anew, so a retransmission goes direct if the agent has
// died meanwhile, or has found that the cgroup is no function's.
static __always_inline int on_syn(struct __sk_buff *skb, struct bpf_sock *sk)
{
	struct flow *flow = bpf_sk_storage_get(&flows, sk, NULL, 0);
	struct standing s = {};
	struct packet p = {};
	struct event e = {};
	__u64 last;
	bool alive;

	if (!flow)
		return ALLOW;
	flow->steered = false;
	if (!classify(skb, true, &s))
		return ALLOW;

	if (is_ipv4(skb)) {
		e.dialled.src = mapped(sk->src_ip4);
		e.dialled.dst = mapped(sk->dst_ip4);
		barrier(); // keeps clang from merging these loads with those below
	} else {
		e.dialled.src = ADDRESS(sk->src_ip6);
		e.dialled.dst = ADDRESS(sk->dst_ip6);
	}
	e.dialled.sport = sk->src_port;
	e.dialled.dport = bpf_ntohs(sk->dst_port);

	alive = agent_alive();
	if (s.unclassified && alive)
		e.kind = EVENT_UNCLASSIFIED;
	else if (!guarded(s.selection, e.dialled.dst, e.dialled.dport) || to_sibling(skb, &s, e.dialled))
		return ALLOW;
	if (!alive)
		return let_go(s.selection, TALLY_DIRECT);

	// IPsec and extension headers hide the SYN; a link-local address means nothing on lo.
	e.netns = flow->netns;
	if (!parse(skb, 0, &p) || p.protocol != IPPROTO_TCP || link_local(p.tuple.dst) || !steerable(e.netns, p.tuple.dst))
		return let_go(s.selection, TALLY_UNGUARDABLE);

	// Linux 6.1 learns from "last + 1" that the length is not 0, but not from a test.
	last = skb->len - p.transport_offset - 1;
	barrier_var(last);
	if (last >= sizeof(e.tcp_header))
		last = sizeof(e.tcp_header) - 1;
	barrier_var(last);
	if (bpf_skb_load_bytes(skb, p.transport_offset, e.tcp_header, last + 1))
		return REFUSE; // shorter than its own header
	e.socket = bpf_get_socket_cookie(skb);
	e.cgroup = bpf_skb_cgroup_id(skb);
	e.ifindex = skb->ifindex;
	e.bound_ifindex = sk->bound_dev_if;
	e.mark = sk->mark & ~steer_mark;
	e.tos = p.tos & 0xfc; // without the ECN bits
	e.wire = p.tuple;

	flow->steered = true;
	if (bpf_ringbuf_output(&events, &e, sizeof(e), 0))
		tally(s.selection, TALLY_RING_FULL);
	return REFUSE; // held: the agent replays it, or answers for the destination
}

// QUIC cannot be read, so it fails at once, and clients fall back to TCP.
static __always_inline int on_datagram(struct __sk_buff *skb)
{
	struct standing s = {};
	struct packet p = {};

	if (!parse(skb, 0, &p) || p.protocol != IPPROTO_UDP || p.tuple.dport != QUIC_PORT)
		return ALLOW;
	if (!classify(skb, true, &s) || !guarded(s.selection, p.tuple.dst, QUIC_PORT))
		return ALLOW;
	if (!(s.selection->flags & SELECTION_DENY) && !agent_alive())
		return ALLOW;
	tally(s.selection, TALLY_QUIC_REFUSED);
	return REFUSE;
}

SEC("cgroup_skb/egress")
int on_egress(struct __sk_buff *skb)
{
	struct bpf_sock *sk = skb->sk;

	if (!sk || !(sk = bpf_sk_fullsock(sk)))
		return ALLOW;
	if (sk->protocol == IPPROTO_UDP)
		return on_datagram(skb);
	if (sk->protocol == IPPROTO_TCP && sk->state == BPF_TCP_SYN_SENT)
		return on_syn(skb, sk);
	return ALLOW;
}

// Spares the agent a dial that nobody waits for any more.
SEC("cgroup/sock_release")
int on_release(struct bpf_sock *sk)
{
	struct event e = {.kind = EVENT_ABANDONED};
	struct flow *flow;

	if (sk->state != BPF_TCP_SYN_SENT)
		return ALLOW;
	flow = bpf_sk_storage_get(&flows, sk, NULL, 0);
	if (flow && flow->steered) {
		e.socket = bpf_get_socket_cookie(sk);
		bpf_ringbuf_output(&events, &e, sizeof(e), 0);
	}
	return ALLOW;
}

// Unlike bpf_sk_assign from TC, this also runs when a SYN reopens a tuple in
// TIME-WAIT, and for the ACK of a SYN cookie.
SEC("sk_lookup")
int on_lookup(struct bpf_sk_lookup *ctx)
{
	struct expected_key key = {.netns = lookup_netns};
	struct bpf_sock *listener;

	if (ctx->protocol != IPPROTO_TCP)
		return SK_PASS;
	if (ctx->family == AF_INET) {
		key.wire.src = mapped(ctx->remote_ip4);
		key.wire.dst = mapped(ctx->local_ip4);
		barrier(); // as in on_syn
	} else {
		key.wire.src = ADDRESS(ctx->remote_ip6);
		key.wire.dst = ADDRESS(ctx->local_ip6);
	}
	key.wire.sport = bpf_ntohs(ctx->remote_port);
	key.wire.dport = ctx->local_port;

	listener = bpf_map_lookup_elem(&expected, &key);
	if (listener) {
		bpf_sk_assign(ctx, listener, BPF_SK_LOOKUP_F_REPLACE);
		bpf_sk_release(listener);
	}
	return SK_PASS;
}

static __always_inline bool steered(struct __sk_buff *skb, __u32 link_header)
{
	struct bpf_sock *sk = skb->sk;
	struct packet p = {};
	bool ours;

	if (sk && (sk = bpf_sk_fullsock(sk)) && sk->protocol != IPPROTO_TCP)
		return false;
	if (sk && sk->type == SOCK_STREAM) {
		struct flow *flow = bpf_sk_storage_get(&flows, sk, NULL, 0);
		return flow && flow->steered;
	}

	// The last ACK or reset of a closed socket has no owner to ask. It is ours
	// if a socket in here poses as its destination.
	if (skb->ingress_ifindex || !parse(skb, link_header, &p) || p.protocol != IPPROTO_TCP)
		return false;
	sk = receiver(skb, &p.tuple);
	if (!sk)
		return false;
	ours = sk->state != BPF_TCP_LISTEN && sk->state != BPF_TCP_TIME_WAIT;
	bpf_sk_release(sk);
	return ours;
}

static __always_inline int on_transmit(struct __sk_buff *skb, __u32 link_header)
{
	struct ethhdr to_loopback = {.h_proto = skb->protocol}; // lo's address is all zeroes

	if (!steered(skb, link_header))
		return TC_ACT_UNSPEC; // the filters behind ours decide
	if ((!link_header && bpf_skb_change_head(skb, ETH_HLEN, 0)) ||
	    bpf_skb_store_bytes(skb, 0, &to_loopback, ETH_HLEN, 0))
		return TC_ACT_SHOT; // out of memory: TCP sends it again
	skb->mark |= steer_mark;
	return bpf_redirect(LOOPBACK_IFINDEX, BPF_F_INGRESS);
}

SEC("tc")
int on_transmit_ethernet(struct __sk_buff *skb)
{
	return on_transmit(skb, ETH_HLEN);
}

// For devices with no link-layer header, such as tun and WireGuard.
SEC("tc")
int on_transmit_ip(struct __sk_buff *skb)
{
	return on_transmit(skb, 0);
}

// Run once by the agent, which in a cgroup namespace cannot find this by path.
SEC("syscall")
int find_own_cgroup(void *ctx)
{
	own_cgroup = bpf_get_current_cgroup_id();
	return 0;
}

char LICENSE[] SEC("license") = "Dual BSD/GPL";
