// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Tells where the agent is ready to hold packets and to send them on.

#pragma once

#include "kernel.h"
#include "packet.h"

struct device_key {
	__u64 netns, ifindex;
};

struct cover {
	bool ipv6;     // that can be guarded too
	bool untracks; // the namespace has the chain that hides what the agent sends from NAT
};

// The interfaces that have the TC program.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 65536);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, struct device_key);
	__type(value, struct cover);
} covered SEC(".maps");

// Reports whether an interface of the packet's namespace is ready. The agent adds its output
// chain only where netfilter is in use, so a namespace that has just begun to use it is not.
static __always_inline bool is_covered(struct __sk_buff *skb, __u64 netns, __u32 ifindex)
{
	struct device_key key = {netns, ifindex};
	const struct cover *cover = bpf_map_lookup_elem(&covered, &key);

	return cover && (cover->ipv6 || is_ipv4(skb)) && (cover->untracks || !is_filtered(net_of(skb)));
}
