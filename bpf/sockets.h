// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// The cgroup programs that decide which connections are guarded. They alone know
// the policies, and whether an agent runs.

#pragma once

#include <linux/errno.h>

#include "classify.h"
#include "covered.h"
#include "mesh.h"
#include "slots.h"

#define QUIC_PORT 443

// The verdicts of cgroup programs.
#define REFUSE 0
#define ALLOW 1

// Linux has bpf_set_retval from 5.18 on. Without it a refusal is EPERM.
volatile const bool has_set_retval;
// False while an agent of an earlier release drains. The connections that it relays have no
// slot, and adopting them would charge their requests twice.
bool adopting;

static __always_inline int refuse_with(int errno)
{
	if (has_set_retval)
		bpf_set_retval(-errno);
	return REFUSE;
}

// Only here can a refusal reach the caller before it has sent anything.
static __always_inline int on_connect(struct bpf_sock_addr *ctx, struct address dst)
{
	struct standing s = {};
	struct endpoint asked;
	bool attended;

	if (ctx->type != SOCK_STREAM || !classify(NULL, false, &s))
		return ALLOW;
	asked = note_asked(ctx, dst, false);
	attended = agent_alive() && guardable(bpf_get_netns_cookie(ctx), dst);
	if (attended ? has_room(s.selection->function) : !(s.selection->flags & SELECTION_DENY))
		return ALLOW;
	if (!guarded(s.selection, asked.address, asked.port))
		return ALLOW;

	if (attended)
		notify(RECORD_LIMIT, 0, bpf_get_current_cgroup_id(), 0);
	else
		tally(s.selection->function, TALLY_DENIED);
	return refuse_with(ECONNREFUSED);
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

// Attached below the root, where a socket load balancer runs before on_connect.
static __always_inline int on_dial(struct bpf_sock_addr *ctx, struct address dst)
{
	struct standing s = {};

	if (ctx->type == SOCK_STREAM && classify(NULL, false, &s))
		note_asked(ctx, dst, true);
	return ALLOW;
}

SEC("cgroup/connect4")
int on_dial4(struct bpf_sock_addr *ctx)
{
	return on_dial(ctx, mapped(ctx->user_ip4));
}

SEC("cgroup/connect6")
int on_dial6(struct bpf_sock_addr *ctx)
{
	return on_dial(ctx, ADDRESS(ctx->user_ip6));
}

// Reports whether a connection is a call that its policy guards. A Service is called
// even if its balancer has chosen the caller's own pod.
static __always_inline bool is_call(struct __sk_buff *skb, const struct standing *s, const struct flow *flow, const struct tuple *own)
{
	struct endpoint to = {own->dst, own->dport};
	bool rewritten = is_balanced(flow, own);

	if (rewritten)
		to = flow->asked;
	return guarded(s->selection, to.address, to.port) && (rewritten || !to_sibling(skb, s, own));
}

// Settles a function's SYN whose connection cannot be guarded.
static __always_inline int let_go(const struct selection *selection, enum tally_kind why)
{
	bool deny = selection->flags & SELECTION_DENY;

	tally(selection->function, deny ? TALLY_DENIED : why);
	return deny ? REFUSE : ALLOW;
}

// Each SYN is judged anew, so a retransmission goes direct if the agent has
// died meanwhile, or has found that the cgroup is no function's.
static __always_inline int on_syn(struct __sk_buff *skb, struct connection *c)
{
	struct standing s = {};
	struct packet p = {};
	struct tuple dialled;
	bool alive, unclassified;
	__u64 netns;

	if (c->slot) // the socket has been disconnected, and is used again
		end_slot(c->flow, c->slot);
	c->slot = NULL;
	if (c->flow)
		c->flow->state = FLOW_UNGUARDED;
	withdraw_asked(c->flow);
	if (!classify(skb, true, &s) || from_mesh_proxy(skb, c->tp, &s))
		return ALLOW;

	read_dialled(skb, c->sk, &dialled);
	if (is_balanced(c->flow, &dialled) && !is_mptcp(c->tp)) // a subflow never meets on_release
		publish_asked(skb, c->flow);
	alive = agent_alive();
	unclassified = s.unclassified && alive;
	if (!unclassified && !is_call(skb, &s, c->flow, &dialled))
		return ALLOW;
	if (!alive) {
		if (c->flow && s.selection->flags & SELECTION_DENY)
			c->flow->state = FLOW_NEW; // an agent may yet send an earlier SYN on
		return let_go(s.selection, TALLY_DIRECT);
	}

	// IPsec and extension headers hide the segments. A link-local address means nothing on lo.
	netns = netns_of(skb);
	if (!parse_tcp(skb, 0, &p) || link_local(p.tuple.dst) || !guardable(netns, p.tuple.dst))
		return let_go(s.selection, TALLY_UNGUARDABLE);
	if (p.end != p.seq)
		return REFUSE; // Fast Open: TCP sends a SYN with no data at once

	if (!c->flow && !(c->flow = store_flow(c->sk)))
		return REFUSE; // it would pass uncounted
	c->flow->netns = netns;
	c->flow->state = FLOW_NEW;
	if (!unclassified && is_covered(skb, netns, skb->ifindex) && !is_mptcp(c->tp))
		return ALLOW;

	// The agent sends it on once it is ready, and with no offer of Multipath TCP.
	if (!report(skb, c, &p, unclassified ? RECORD_UNCLASSIFIED : RECORD_SYN, skb->len, true))
		tally(s.selection->function, TALLY_RING_FULL);
	return REFUSE;
}

// Gives a new connection its slot, at the last packet of its handshake. So a
// host that does not answer takes up none.
static __always_inline int on_established(struct __sk_buff *skb, struct connection *c)
{
	struct standing s = {};

	if (!classify(skb, true, &s)) {
		c->flow->state = FLOW_UNGUARDED; // its policy has gone since
		return ALLOW;
	}
	if (!has_room(s.selection->function)) { // a burst has outrun on_connect
		notify(RECORD_LIMIT, 0, bpf_skb_cgroup_id(skb), 0);
		c->flow->state = FLOW_DOOMED;
		return ALLOW;
	}
	// After a refusal the next packet tries again.
	return begin_holding(skb, c, s.selection->function, ORIGIN_HANDSHAKE) ? ALLOW : REFUSE;
}

// With no agent to read them, bytes past `next` end the holding.
static __always_inline void on_unattended(struct __sk_buff *skb, struct slot *slot)
{
	struct standing s = {};
	struct packet p = {};

	if (!parse_tcp(skb, 0, &p) || !goes_past(&p, slot->next))
		return;
	if (slot->wishes & WISH_MIDWAY || !classify(skb, true, &s) || !(s.selection->flags & SELECTION_DENY)) {
		end_holding(slot, MODE_LOST);
		return;
	}
	tally(s.selection->function, TALLY_DENIED);
	end_holding(slot, MODE_DOOMED);
}

#define WORD(a, b, c, d) bpf_htonl((a) << 24 | (b) << 16 | (c) << 8 | (d))

static __always_inline bool starts_like_request(struct __sk_buff *skb, const struct packet *p)
{
	__be32 w;

	if (bpf_skb_load_bytes(skb, p->payload, &w, sizeof(w)))
		return false;
	return w == WORD('G', 'E', 'T', ' ') || w == WORD('P', 'O', 'S', 'T') || w == WORD('P', 'U', 'T', ' ') ||
	       w == WORD('H', 'E', 'A', 'D') || w == WORD('D', 'E', 'L', 'E') || w == WORD('P', 'A', 'T', 'C') ||
	       w == WORD('O', 'P', 'T', 'I');
}

static __always_inline bool was_accepted(struct __sk_buff *skb, const struct tuple *own)
{
	struct bpf_sock *listener = listener_at(skb, &own->src, own->sport);

	if (!listener)
		return false;
	bpf_sk_release(listener);
	return true;
}

// Takes up a connection that is older than its policy or the agent, at what looks
// like its next request. Much unguarded TCP comes here, so the cheap tests are first.
static __always_inline int adopt(struct __sk_buff *skb, struct connection *c)
{
	struct standing s = {};
	struct packet p = {};
	struct tuple dialled;
	__u64 netns;
	bool alive;

	if (c->tp->snd_una != c->tp->snd_nxt)
		return ALLOW;
	if (!parse_tcp(skb, 0, &p) || !starts_like_request(skb, &p) || !adopting || !classify(skb, true, &s))
		return ALLOW;
	alive = agent_alive();
	if (alive ? s.unclassified : !(s.selection->flags & SELECTION_DENY))
		return ALLOW;
	read_dialled(skb, c->sk, &dialled);
	if (!is_call(skb, &s, c->flow, &dialled) || link_local(p.tuple.dst) || is_mptcp(c->tp))
		return ALLOW;
	if (was_accepted(skb, &dialled) || from_mesh_proxy(skb, c->tp, &s))
		return ALLOW;
	netns = netns_of(skb);
	if (alive && !guardable(netns, p.tuple.dst))
		return ALLOW;

	if (!c->flow && !(c->flow = store_flow(c->sk)))
		return ALLOW;
	c->flow->netns = netns;
	if (!alive) {
		tally(s.selection->function, TALLY_DENIED);
		if (c->slot)
			c->slot->mode = MODE_DOOMED;
		else
			c->flow->state = FLOW_DOOMED;
	} else if (!is_covered(skb, netns, skb->ifindex)) {
		report(skb, c, &p, RECORD_UNCOVERED, p.payload, true);
		return REFUSE; // TCP takes it as not sent, and tries again when the agent is ready
	} else if (c->slot || has_room(s.selection->function)) {
		begin_holding(skb, c, s.selection->function, ORIGIN_ADOPTION);
	} else {
		notify(RECORD_LIMIT, 0, bpf_skb_cgroup_id(skb), 0); // it stays open and unguarded, because it is older than the limit
	}
	return ALLOW;
}

// QUIC cannot be read, so it fails at once, and clients fall back to TCP.
static __always_inline int on_datagram(struct __sk_buff *skb)
{
	struct standing s = {};
	struct packet p = {};
	__be16 ports[2];

	if (!parse_ip(skb, 0, &p) || p.protocol != IPPROTO_UDP || bpf_skb_load_bytes(skb, p.transport, ports, sizeof(ports)))
		return ALLOW;
	if (ports[1] != bpf_htons(QUIC_PORT) || !classify(skb, true, &s) || !guarded(s.selection, p.tuple.dst, QUIC_PORT))
		return ALLOW;
	if (!(s.selection->flags & SELECTION_DENY) && !agent_alive())
		return ALLOW;
	tally(s.selection->function, TALLY_QUIC_REFUSED);
	return REFUSE;
}

SEC("cgroup_skb/egress")
int on_egress(struct __sk_buff *skb)
{
	struct connection c = {.sk = skb->sk};

	if (!c.sk)
		return ALLOW;
	if (!(c.tp = as_tcp(c.sk)))
		return (c.sk = bpf_sk_fullsock(c.sk)) && c.sk->protocol == IPPROTO_UDP ? on_datagram(skb) : ALLOW;
	if (c.sk->state == BPF_TCP_LISTEN)
		return ALLOW;
	c.flow = flow_of(c.sk, cookie_of(c.tp));
	if (!c.flow) {
		if (recall(skb, true, cgroup_of_socket(c.tp)) & FOUND_NOBODY)
			return ALLOW; // it gets no cookie from us, which spares it the search for a flow
		if (!cookie_of(c.tp))
			c.flow = flow_of(c.sk, bpf_get_socket_cookie(skb));
	}

	c.slot = slot_of(c.flow);
	if (c.sk->state == BPF_TCP_SYN_SENT)
		return on_syn(skb, &c);
	if (c.flow && c.flow->state == FLOW_NEW && on_established(skb, &c) == REFUSE)
		return REFUSE;

	if (c.slot && c.slot->mode == MODE_HOLD) {
		if (!after(c.tp->snd_una, c.slot->next)) {
			if (after(c.tp->write_seq, c.slot->next) && !agent_alive())
				on_unattended(skb, c.slot);
			return ALLOW;
		}
		end_holding(c.slot, MODE_LOST); // bytes have left by an interface that had no TC program
	}
	// The agent is stalled, so this relayed connection would hang. It is reset, as it would
	// be after a crash, but only when the function sends on it.
	if (c.slot && c.slot->mode == MODE_RELAYED && agent_stalled())
		c.slot->mode = MODE_DOOMED;
	if (c.slot && c.slot->mode == MODE_ANSWERED && !agent_alive())
		__sync_val_compare_and_swap(&c.slot->mode, MODE_ANSWERED, MODE_DOOMED);
	if (c.slot ? c.slot->mode == MODE_LOST : !c.flow || c.flow->state == FLOW_UNGUARDED)
		return adopt(skb, &c);
	return ALLOW;
}

SEC("cgroup/sock_release")
int on_release(struct bpf_sock *sk)
{
	struct tcp_sock *tp = (struct tcp_sock *)sk;
	__u64 socket = bpf_get_socket_cookie(sk);
	struct flow *flow = flow_of(sk, socket);
	struct slot *slot = slot_of(flow);
	__u32 write_seq;
	bool orphaned, passes;

	if (!flow)
		return ALLOW;
	withdraw_asked(flow);
	write_seq = BPF_CORE_READ(tp, write_seq);
	// A socket that was reset after a request was held may never send it again, but
	// the agent still reads that request before it frees the slot.
	orphaned = slot && sk->state != BPF_TCP_CLOSE && has_unread_bytes(slot, write_seq);
	if (slot && !orphaned)
		end_slot(flow, slot);
	// Only a socket whose packets all pass, and that has no bytes left to send, can do without a flow.
	passes = flow->state == FLOW_CLOSED || flow->state == FLOW_UNGUARDED;
	leave_seat(sk, socket, !passes || BPF_CORE_READ(tp, snd_una) != write_seq);
	if (slot && orphaned)
		slot->orphaned = slot->watched = true; // most likely on_ingress ends it
	return ALLOW;
}

// Run by the agent for each slot that the sweep has found dead.
SEC("syscall")
int uncount_slot(const __u32 *ctx)
{
	__u32 index = *ctx;
	struct slot *slot = bpf_map_lookup_elem(&slots, &index);

	if (slot)
		uncount(slot);
	return 0;
}

// The answer of find_own_cgroup.
__u64 own_cgroup;

// Run once by the agent, which in a cgroup namespace cannot find this by path.
SEC("syscall")
int find_own_cgroup(void *ctx)
{
	own_cgroup = bpf_get_current_cgroup_id();
	return 0;
}

// Run by the agent, on a thread that is in the namespace in question.
SEC("syscall")
int find_netfilter(void *ctx)
{
	struct task_struct *task = (struct task_struct *)bpf_get_current_task();

	return is_filtered(BPF_CORE_READ(task, nsproxy, net_ns));
}
