// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Tells gate.c whose a socket is, and whether its destination is guarded.

#pragma once

#include <stdbool.h>

#include "dialled.h"
#include "maps.h"
#include "packet.h"

#include <bpf/bpf_endian.h>

#define MAX_CGROUP_DEPTH 32

// Where a cgroup stands in the agent's policies.
struct standing {
	const struct selection *selection;
	__u32 level; // of the cgroup that decided
	bool unclassified;
};

// Walks down to the cgroup of the packet's socket or, without a packet, of the
// running task. Returns false if that is surely no function's.
static __always_inline bool classify(struct __sk_buff *skb, bool has_skb, struct standing *s)
{
	const struct cgroup_entry *entry = NULL;
	bool newborn = false;
	__u64 id;

	for (__u32 level = 0; level < MAX_CGROUP_DEPTH; level++) {
		id = has_skb ? bpf_skb_ancestor_cgroup_id(skb, level) : bpf_get_current_ancestor_cgroup_id(level);
		if (!id)
			break;
		const struct cgroup_entry *next = bpf_map_lookup_elem(&cgroups, &id);
		if (!next) {
			barrier_var(entry); // or clang ORs the two pointers, which the verifier refuses
			if (!entry)
				continue; // still above --cgroup-root
			newborn = true;
			break;
		}
		entry = next;
		s->level = level;
		if (!(entry->own.flags & SELECTION_OPEN))
			break;
	}
	if (!entry)
		return false;

	s->selection = newborn ? &entry->newborn : &entry->own;
	s->unclassified = newborn || entry->own.flags & SELECTION_WAITING;
	if (!s->selection->function && !s->unclassified)
		return false;
	id = has_skb ? bpf_skb_cgroup_id(skb) : bpf_get_current_cgroup_id();
	return !bpf_map_lookup_elem(&agents, &id);
}

// The agent adds one to this after each change that can make a cgroup a function's.
__u32 selection_edition;
// The latest results of classify: the edition, whether it was a function's, and the low half
// of the cgroup's id, which no two living cgroups share.
__u64 classified[256];

// Returns false if classify would, mostly without its lookups.
static __always_inline bool may_be_function(struct __sk_buff *skb)
{
	const __u64 yes = 1ULL << 32;
	__u32 cgroup = bpf_skb_cgroup_id(skb);
	__u64 stamp = (__u64)(*(volatile __u32 *)&selection_edition) << 33 | cgroup;
	volatile __u64 *kept = &classified[cgroup % (sizeof(classified) / sizeof(*classified))];
	__u64 result = *kept;
	struct standing s = {};

	if ((result & ~yes) != stamp)
		*kept = result = classify(skb, true, &s) ? stamp | yes : stamp;
	return result & yes;
}

static __always_inline bool listed(const struct selection *selection, enum list list, struct address value)
{
	bool ipv4 = is_mapped(value);
	struct destination key = {8 * (sizeof(key) - sizeof(key.prefix_bits)), selection->filter, list, ipv4, value};

	return bpf_map_lookup_elem(&destinations, &key);
}

// Applies the policy's skip and only.
static __always_inline bool guarded(const struct selection *s, struct address dst, __u16 dport)
{
	struct address port = {{bpf_htonl(dport)}};

	if (!s->function)
		return false;
	if (s->flags & SELECTION_SKIPS && (listed(s, LIST_SKIP_PORTS, port) || listed(s, LIST_SKIP_CIDRS, dst)))
		return false;
	if (s->flags & SELECTION_ONLY_PORTS && !listed(s, LIST_ONLY_PORTS, port))
		return false;
	return !(s->flags & SELECTION_ONLY_CIDRS) || listed(s, LIST_ONLY_CIDRS, dst);
}

static __always_inline bool guardable(__u64 netns, struct address dst)
{
	const enum outage *outage = bpf_map_lookup_elem(&unguardable, &netns);

	return !outage || (*outage == OUTAGE_IPV6 && is_mapped(dst));
}

// Reports whether the packet's interface has the TC program.
static __always_inline bool is_covered(struct __sk_buff *skb, __u64 netns)
{
	struct device_key key = {netns, skb->ifindex};
	const __u8 *ipv6 = bpf_map_lookup_elem(&covered, &key);

	return ipv6 && (*ipv6 || is_ipv4(skb));
}

// Reports whether another container of the sender's pod listens at the address
// that was dialled, and the packet goes there. A mesh sends it to its proxy instead.
static __always_inline bool to_sibling(struct __sk_buff *skb, const struct standing *s, const struct tuple *dialled)
{
	struct bpf_sock *sk, *full;
	struct packet p = {};
	bool sibling = false;

	if (!(s->selection->flags & SELECTION_CONTAINER) || skb->ifindex != LOOPBACK_IFINDEX)
		return false;
	if (!parse_tcp(skb, 0, &p) || !same_endpoint(&(struct endpoint){p.tuple.dst, p.tuple.dport}, &dialled->dst, dialled->dport))
		return false;
	sk = listener_at(skb, &dialled->dst, dialled->dport);
	if (!sk)
		return false;
	full = bpf_sk_fullsock(sk);
	if (full)
		sibling = bpf_sk_ancestor_cgroup_id(full, s->level - 1) == bpf_skb_ancestor_cgroup_id(skb, s->level - 1) &&
			  bpf_sk_ancestor_cgroup_id(full, s->level) != bpf_skb_ancestor_cgroup_id(skb, s->level);
	bpf_sk_release(sk);
	return sibling;
}
