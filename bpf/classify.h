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

// What a walk down the cgroups has found. Its low bits are the level of the cgroup that decided.
#define FOUND_LEVEL (MAX_CGROUP_DEPTH - 1)
#define FOUND_NEWBORN (1 << 5) // that cgroup's child is not known yet
#define FOUND_NOBODY (1 << 6)  // it is surely no function's
#define FOUND_BITS 7

// The agent adds one to this after each change to `cgroups`.
__u32 selection_edition;
// The latest walks: the edition, the low half of the cgroup's id, which no two living cgroups
// share, and what was found.
__u64 walks[256];

// What follows is about the cgroup of the packet's socket or, without a packet, of the running task.

static __always_inline __u64 cgroup_of(struct __sk_buff *skb, bool has_skb)
{
	return has_skb ? bpf_skb_cgroup_id(skb) : bpf_get_current_cgroup_id();
}

static __always_inline __u64 ancestor_at(struct __sk_buff *skb, bool has_skb, __u32 level)
{
	return has_skb ? bpf_skb_ancestor_cgroup_id(skb, level) : bpf_get_current_ancestor_cgroup_id(level);
}

static __always_inline __u32 walk(struct __sk_buff *skb, bool has_skb)
{
	__u32 found = FOUND_NOBODY;
	bool entered = false;
	__u64 id;

	for (__u32 level = 0; level < MAX_CGROUP_DEPTH && (id = ancestor_at(skb, has_skb, level)); level++) {
		const struct cgroup_entry *entry = bpf_map_lookup_elem(&cgroups, &id);

		if (!entry && entered)
			return (level - 1) | FOUND_NEWBORN;
		if (!entry)
			continue; // still above --cgroup-root
		entered = true;
		found = entry->own.function || entry->own.flags & SELECTION_WAITING ? level : FOUND_NOBODY;
		if (!(entry->own.flags & SELECTION_OPEN))
			break;
	}
	return found;
}

// As global functions these are verified once. Inlined, each level that a walk can end at is
// another way through its caller, which brings some kernels near their verifier's limit.

__noinline __u32 walk_for_packet(struct __sk_buff *skb)
{
	return walk(skb, true);
}

__noinline __u32 walk_for_task(void)
{
	return walk(NULL, false);
}

// Returns what walk would, mostly without its lookups.
static __always_inline __u32 recall(struct __sk_buff *skb, bool has_skb, __u32 cgroup)
{
	const __u64 found = (1 << FOUND_BITS) - 1;
	__u64 stamp = ((__u64)(*(volatile __u32 *)&selection_edition) << 32 | cgroup) << FOUND_BITS;
	volatile __u64 *kept = &walks[cgroup % (sizeof(walks) / sizeof(*walks))];
	__u64 result = *kept;

	if ((result & ~found) != stamp)
		*kept = result = stamp | (has_skb ? walk_for_packet(skb) : walk_for_task());
	return result & found;
}

// Returns false if the cgroup is surely no function's.
static __always_inline bool classify(struct __sk_buff *skb, bool has_skb, struct standing *s)
{
	__u64 id, own = cgroup_of(skb, has_skb);
	__u32 found = recall(skb, has_skb, own);
	const struct cgroup_entry *entry;

	if (found & FOUND_NOBODY)
		return false;
	s->level = found & FOUND_LEVEL;
	id = ancestor_at(skb, has_skb, s->level);
	if (!(entry = bpf_map_lookup_elem(&cgroups, &id)))
		return false; // the cgroup has just gone
	s->selection = found & FOUND_NEWBORN ? &entry->newborn : &entry->own;
	s->unclassified = found & FOUND_NEWBORN || entry->own.flags & SELECTION_WAITING;
	return !bpf_map_lookup_elem(&agents, &own);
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
