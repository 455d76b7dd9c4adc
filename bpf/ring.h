// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Writes the records that the agent reads.

#pragma once

#include "dialled.h"
#include "kernel.h"
#include "maps.h"
#include "packet.h"

// Records that are in no hurry wake the agent once there are this many bytes.
#define RING_WAKE (128 << 10)
// Past this, each function has only its share of the rest.
#define RING_CROWDED (RING_SIZE / 2)
#define RING_SHARE (160 << 10)

// The sizes that records have in the ring.
#define TINY_RECORD 512
#define SMALL_RECORD 2048
#define LARGE_RECORD (18 << 10)
#define HUGE_RECORD (65 << 10)
#define DOUBLE_RECORD (129 << 10) // on lo, TCP may send two segments of 64 KiB as one
#define MAX_FRAME (DOUBLE_RECORD - sizeof(struct record))

// A function's connection, as one of its packets finds it.
struct connection {
	struct bpf_sock *sk;
	struct tcp_sock *tp;
	struct flow *flow;
	struct slot *slot;
};

// Returns how much of the ring a frame of this length takes.
static __always_inline __u32 record_size(__u32 length)
{
	__u32 size = sizeof(struct record) + length;

	if (size <= SMALL_RECORD)
		return size <= TINY_RECORD ? TINY_RECORD : SMALL_RECORD;
	if (size <= HUGE_RECORD)
		return size <= LARGE_RECORD ? LARGE_RECORD : HUGE_RECORD;
	return DOUBLE_RECORD;
}

// Keeps a function that fills the ring from filling it for the others too.
static __always_inline bool has_share(__u64 function, __u32 length)
{
	struct usage *usage = bpf_map_lookup_elem(&usages, &function);

	if (!usage)
		return true;
	if (bpf_ringbuf_query(&records, BPF_RB_CONS_POS) >= usage->queued_until) {
		usage->queued_until = bpf_ringbuf_query(&records, BPF_RB_PROD_POS);
		usage->queued = 0;
	}
	usage->queued += record_size(length);
	return usage->queued <= RING_SHARE;
}

// By itself, the ring wakes only a reader that has read every earlier record. Records that
// are not urgent stay unread, and would prevent that. So the reader sets a flag when it
// sleeps, and the program wakes it. The reader looks at the ring once more after it sets the
// flag, and a record shows there as soon as it is reserved, so none is missed.
static __always_inline void submit(struct record *record, bool urgent)
{
	struct globals *g = shared();
	bool wake = urgent && g && __sync_lock_test_and_set(&g->asleep, 0);

	bpf_ringbuf_submit(record, wake ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP);
}

// Sends a record that has no frame.
static __always_inline void notify(enum record_kind kind, __u64 socket, __u64 cgroup, __u32 slot)
{
	bool crowded = bpf_ringbuf_query(&records, BPF_RB_AVAIL_DATA) > RING_CROWDED;
	struct record *record = crowded ? NULL : bpf_ringbuf_reserve(&records, sizeof(*record), 0);

	if (!record)
		return; // the sweep finds a slot that is not freed
	*record = (struct record){.kind = kind, .socket = socket, .cgroup = cgroup, .slot = slot};
	submit(record, kind == RECORD_LIMIT);
}

// Returns a record with the frame's first `length` bytes, if they fit in `size`.
// The verifier needs that to be a constant.
static __always_inline struct record *reserve(struct __sk_buff *skb, __u32 length, const __u32 size)
{
	struct record *record = bpf_ringbuf_reserve(&records, size, 0);
	__u64 last = length - 1;

	if (!record)
		return NULL;
	// Linux 6.1 learns from "last + 1" that the length is not 0, but not from a test.
	barrier_var(last);
	if (last >= size - sizeof(*record) || bpf_skb_load_bytes(skb, 0, record + 1, last + 1)) {
		bpf_ringbuf_discard(record, BPF_RB_NO_WAKEUP);
		return NULL;
	}
	return record;
}

static __always_inline struct record *copy_frame(struct __sk_buff *skb, __u32 length)
{
	__u32 size = sizeof(struct record) + length;

	if (size <= TINY_RECORD)
		return reserve(skb, length, TINY_RECORD);
	if (size <= SMALL_RECORD)
		return reserve(skb, length, SMALL_RECORD);
	if (size <= LARGE_RECORD)
		return reserve(skb, length, LARGE_RECORD);
	if (size <= HUGE_RECORD)
		return reserve(skb, length, HUGE_RECORD);
	return reserve(skb, length, DOUBLE_RECORD); // TCP repeats a longer one in parts
}

// Sends the first `length` bytes of a packet to the agent, with all that it needs
// to send the packet on or to take the connection over.
static __always_inline bool report(struct __sk_buff *skb, const struct connection *c, const struct packet *p,
				   enum record_kind kind, __u32 length, bool urgent)
{
	__u64 used = bpf_ringbuf_query(&records, BPF_RB_AVAIL_DATA);
	struct tcp_sock *tp = c->tp;
	struct record *record;
	// Read before the record has its place. Another CPU may deliver a segment meanwhile,
	// whose copy comes later in the ring; the agent would take that copy for missed.
	__u32 received = *(volatile __u32 *)&tp->rcv_nxt, state = *(volatile __u32 *)&c->sk->state;

	if (used > RING_CROWDED && c->slot && !has_share(c->slot->function, length))
		return false;
	record = copy_frame(skb, length);
	if (!record)
		return false;

	record->socket = cookie_of(tp);
	record->cgroup = cgroup_of_socket(tp);
	record->netns = c->flow->netns;
	record->slot = c->flow->slot;
	record->kind = kind;
	record->copied = length;
	record->length = skb->len;
	record->ifindex = skb->ifindex;
	record->mark = skb->mark;
	record->priority = skb->priority;
	record->link_header = p->network;
	record->gso_size = skb->gso_segs > 1 ? skb->gso_size : 0;
	read_dialled(skb, c->sk, &record->dialled);
	record->asked = c->flow->asked;
	if (!c->flow->published)
		record->asked.port = 0;
	record->tcp = (struct tcp_state){
		.snd_una = tp->snd_una,
		.rcv_nxt = received,
		.snd_wnd = tp->snd_wnd,
		.rcv_wnd = tp->rcv_wnd,
		.ts_recent = tp->rx_opt.ts_recent,
		.user_timeout = tp->inet_conn.icsk_user_timeout,
		.mss = tp->mss_cache,
		.snd_wscale = BPF_CORE_READ_BITFIELD(tp, rx_opt.snd_wscale),
		.rcv_wscale = BPF_CORE_READ_BITFIELD(tp, rx_opt.rcv_wscale),
		.sack = BPF_CORE_READ_BITFIELD(tp, rx_opt.sack_ok),
		.state = state,
	};
	submit(record, urgent || used > RING_WAKE);
	return true;
}
