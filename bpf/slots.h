// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Gives connections their slots, and ends their use of them.

#pragma once

#include "liveness.h"
#include "maps.h"
#include "ring.h"

// If its first choice is taken, a connection tries slots at random, so an eighth stays empty.
#define USABLE_SLOTS (SLOTS / 8 * 7)
#define SLOT_TRIES 64

// The most connections that one function may have.
volatile const __u32 max_connections;

static __always_inline struct slot *slot_of(const struct flow *flow)
{
	struct slot *slot = flow && flow->state == FLOW_SLOTTED ? bpf_map_lookup_elem(&slots, &flow->slot) : NULL;

	// The agent frees a closed socket's slot if it can no longer look into its namespace.
	return slot && slot->socket == flow->socket ? slot : NULL;
}

// A function may take three quarters of the slots that the others leave.
static __always_inline bool has_room(__u64 function)
{
	const struct usage *usage = bpf_map_lookup_elem(&usages, &function);
	const struct globals *g = shared();
	__s64 open = usage ? usage->open : 0;

	return g && open < max_connections && open < 3 * (USABLE_SLOTS - (__s64)g->open);
}

static __always_inline void count(__u64 function, __s64 change)
{
	struct usage *usage = bpf_map_lookup_elem(&usages, &function), none = {};
	struct globals *g = shared();

	if (!usage && change > 0) {
		bpf_map_update_elem(&usages, &function, &none, BPF_NOEXIST);
		usage = bpf_map_lookup_elem(&usages, &function);
	}
	if (usage)
		__sync_fetch_and_add(&usage->open, change);
	if (g)
		__sync_fetch_and_add(&g->open, change);
}

static __always_inline void uncount(struct slot *slot)
{
	if (__sync_lock_test_and_set(&slot->counted, 0))
		count(slot->function, -1);
}

// Returns the index of a slot that is now the socket's, or -1. As a global
// function it is verified once, and not for each way that leads to it.
__noinline int claim_slot(__u64 socket, __u64 function, __u32 first)
{
	for (int i = 0; i < SLOT_TRIES; i++) {
		__u32 index = (i ? bpf_get_prandom_u32() : first) % SLOTS;
		struct slot *slot = bpf_map_lookup_elem(&slots, &index);

		if (slot && !slot->socket && !__sync_val_compare_and_swap(&slot->socket, 0, socket)) {
			slot->function = function;
			slot->orphaned = false;
			slot->counted = true;
			count(function, 1);
			return index;
		}
	}
	return -1;
}

// Begins to hold what the function sends, from its first unacknowledged byte.
static __always_inline bool begin_holding(struct __sk_buff *skb, struct connection *c, __u64 function, enum origin origin)
{
	if (!c->slot) {
		// Cookies are given out in a row, so a cookie's slot is next to one that is in the cache.
		// A socket that is used again goes elsewhere, or its old records would pass for new.
		__u64 socket = bpf_get_socket_cookie(skb);
		int claimed = claim_slot(socket, function, c->flow->slot ? bpf_get_prandom_u32() : socket);
		__u32 index = claimed;

		if (claimed < 0 || !(c->slot = bpf_map_lookup_elem(&slots, &index)))
			return false;
		c->flow->socket = c->slot->socket;
		c->flow->slot = index;
		c->slot->netns = c->flow->netns;
		c->slot->watched = !meets_release(c->tp);
	}
	c->slot->next = c->tp->snd_una;
	c->slot->passed = c->slot->wanted = c->tp->rcv_nxt;
	c->slot->wishes = WISH_COPIES | (origin == ORIGIN_HANDSHAKE ? WISH_PROMPT | WISH_GREETING : 0);
	c->slot->origin = origin;
	c->slot->mode = MODE_HOLD;
	// The exchange also orders the writes above, for a packet that arrives meanwhile.
	__sync_lock_test_and_set(&c->flow->state, FLOW_SLOTTED);
	return true;
}

// Gives a slot another mode, and returns false if the agent has done that first. To undo a
// takeover would let both the function and the proxy write to the server.
static __always_inline bool end_holding(struct slot *slot, enum mode mode)
{
	return __sync_val_compare_and_swap(&slot->mode, MODE_HOLD, mode) == MODE_HOLD;
}

// Ends a socket's use of its slot. Only the agent frees it, after the records
// that are ahead in the ring, so that it never writes to another connection's.
static __always_inline void end_slot(struct flow *flow, struct slot *slot)
{
	enum flow_state final = FLOW_CLOSED;

	if (slot->mode == MODE_RELAYED)
		final = FLOW_RELAYED;
	if (slot->mode == MODE_DOOMED || slot->mode == MODE_ANSWERED)
		final = FLOW_DOOMED;
	if (__sync_val_compare_and_swap(&flow->state, FLOW_SLOTTED, final) != FLOW_SLOTTED)
		return;
	uncount(slot);
	notify(RECORD_CLOSED, slot->socket, 0, flow->slot);
}

// A closed socket goes on sending what was written to it, requests included. After an
// answer, the agent has to see even its FIN.
static __always_inline bool has_unread_bytes(const struct slot *slot, __u32 write_seq)
{
	return slot->mode == MODE_ANSWERED || (slot->mode == MODE_HOLD && after(write_seq, slot->next));
}
