// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Keeps the address that a function gave to connect(). A socket load balancer may
// put another in its place, but policies speak of the first.

#pragma once

#include "kernel.h"
#include "maps.h"
#include "packet.h"

static __always_inline bool same_endpoint(const struct endpoint *a, const struct address *address, __u16 port)
{
	const __be32 *x = a->address.words, *y = address->words;

	return !((a->port ^ port) | (x[0] ^ y[0]) | (x[1] ^ y[1]) | (x[2] ^ y[2]) | (x[3] ^ y[3]));
}

// False while an earlier agent's programs may run, which may know no seats.
bool seating;

static __always_inline struct flow *dialling_flow(struct bpf_sock_addr *ctx)
{
	__u64 socket = bpf_get_socket_cookie(ctx);
	struct bpf_sock *sk = ctx->sk;
	struct flow *flow = flow_of(sk, socket);
	struct tcp_sock *tp;

	if (flow)
		return flow;
	return seating && (tp = bpf_skc_to_tcp_sock(sk)) && meets_release(tp) ? seat_flow(sk, socket) : store_flow(sk);
}

// Notes and returns what connect() was given. If `early`, the caller runs ahead of
// the balancer, and on_connect is to keep this note.
static __always_inline struct endpoint note_asked(struct bpf_sock_addr *ctx, struct address dst, bool early)
{
	struct flow *flow = dialling_flow(ctx);
	struct endpoint asked = {dst, bpf_ntohs(ctx->user_port)};

	if (!flow)
		return asked;
	if (flow->asked_early && !early)
		asked = flow->asked;
	flow->asked = asked;
	flow->asked_early = early;
	return asked;
}

// Reports whether the socket was given another address than the function asked for.
// That the kernel turns an address of zeroes into localhost does not count.
static __always_inline bool is_balanced(const struct flow *flow, const struct tuple *own)
{
	const __be32 *words;

	if (!flow || !flow->asked.port)
		return false;
	words = flow->asked.address.words;
	return (words[0] | words[1] | words[3]) && !same_endpoint(&flow->asked, &own->dst, own->dport);
}

// Records the address by the socket's cookie, because the agent can read a socket's
// storage only through a descriptor of it.
static __always_inline void publish_asked(struct __sk_buff *skb, struct flow *flow)
{
	flow->socket = bpf_get_socket_cookie(skb);
	flow->published = !bpf_map_update_elem(&balanced, &flow->socket, &flow->asked, BPF_ANY);
}

static __always_inline void withdraw_asked(struct flow *flow)
{
	if (flow && flow->published) {
		bpf_map_delete_elem(&balanced, &flow->socket);
		flow->published = false;
	}
}
