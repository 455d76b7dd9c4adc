// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Knows a service mesh's proxy inside a selected cgroup. It only passes on what the
// application sends and receives, so to charge it would count each call twice.

#pragma once

#include "classify.h"
#include "kernel.h"

// How each mesh's own packet rules tell its proxy, and where they send calls to it.
#define ISTIO_USER 1337
#define ISTIO_AMBIENT_MARK 0x539
#define ISTIO_MARK_MASK 0xfff
#define ISTIO_PORT 15001
#define LINKERD_USER 2102
#define LINKERD_PORT 4140

// A user id alone may be chance, so the sender's cgroup must also have the proxy's
// listener. A container that a policy has selected is never taken for one.
static __always_inline bool from_mesh_proxy(struct __sk_buff *skb, struct tcp_sock *tp, const struct standing *s)
{
	__u32 user = bpf_get_socket_uid(skb);
	struct bpf_sock_tuple key = {.ipv4.daddr = bpf_htonl(INADDR_LOOPBACK)};
	struct bpf_sock *listener, *full;
	bool own;

	if (user == ISTIO_USER || (sock_of(tp)->sk_mark & ISTIO_MARK_MASK) == ISTIO_AMBIENT_MARK)
		key.ipv4.dport = bpf_htons(ISTIO_PORT);
	else if (user == LINKERD_USER)
		key.ipv4.dport = bpf_htons(LINKERD_PORT);
	else
		return false;
	if (s->selection->flags & SELECTION_CONTAINER)
		return false;
	listener = bpf_skc_lookup_tcp(skb, &key, sizeof(key.ipv4), BPF_F_CURRENT_NETNS, 0);
	if (!listener)
		return false;
	full = bpf_sk_fullsock(listener);
	own = full && bpf_sk_cgroup_id(full) == bpf_skb_cgroup_id(skb);
	bpf_sk_release(listener);
	return own;
}
