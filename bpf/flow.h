// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Keeps a flow for each socket that is, or may be, a function's connection.
//
// A flow can always be in its socket's storage. But to make and free that slows a short
// connection by several percent. So from connect() to close(), a flow has the seat that its
// socket's cookie points to, if that was vacant.

#pragma once

#include <stdbool.h>

#include "common.h"

#define SEATS (1 << 15)
// A program on another CPU may have found a seat just before it was left. So it is not given
// out again for this long, in nanoseconds.
#define SEAT_REST 1000000000ULL
#define SEAT_LEFT (1ULL << 63)

enum flow_state {
	FLOW_UNGUARDED, // it may be adopted
	FLOW_NEW,       // its SYN is a function's, and its next packet gets a slot
	FLOW_SLOTTED,   // its slot says what happens
	// The rest are final, and have no slot.
	FLOW_CLOSED,  // all that it has left to send is allowed
	FLOW_RELAYED, // as MODE_RELAYED
	FLOW_DOOMED,  // as MODE_DOOMED
};

enum speech {
	SPEECH_UNKNOWN, // the connection is older than the programs
	SPEECH_NONE,    // nothing has been sent yet
	SPEECH_CONNECT, // it has asked a proxy for a tunnel
	SPEECH_TLS,
	SPEECH_OTHER,
};

// Both gate.c and arrivals.c use this.
struct flow {
	__u64 socket, netns;
	__u32 slot;
	enum flow_state state;
	struct endpoint asked; // what connect() was given
	__u16 asked_early;     // on_dial has noted that, and on_connect has yet to run
	__u16 published;       // it is in `balanced`
	enum speech speech;    // only arrivals.c uses this
};

// This map and the next are pinned: see maps.h for what that demands.
struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, int);
	__type(value, struct flow);
} sockets SEC(".maps");

struct seat {
	__u64 holder; // a cookie; or SEAT_LEFT and the time of that; or 0 if it has never been taken
	struct flow flow;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, SEATS);
	__uint(map_flags, BPF_F_MMAPABLE); // so that each seat is one line of the CPU's cache
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, __u32);
	__type(value, struct seat);
} seats SEC(".maps");

static __always_inline struct seat *seat_for(__u64 socket)
{
	__u32 index = socket % SEATS;

	return bpf_map_lookup_elem(&seats, &index);
}

// Returns the flow of the socket with this cookie, if it has one. It has none without a cookie.
static __always_inline struct flow *flow_of(struct bpf_sock *sk, __u64 socket)
{
	struct seat *seat;

	if (!socket)
		return NULL;
	seat = seat_for(socket);
	return seat && seat->holder == socket ? &seat->flow : bpf_sk_storage_get(&sockets, sk, NULL, 0);
}

// Gives a flow to a socket that has none.
static __always_inline struct flow *store_flow(struct bpf_sock *sk)
{
	return bpf_sk_storage_get(&sockets, sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
}

// The same, for a socket that sends nothing yet, and will meet leave_seat.
static __always_inline struct flow *seat_flow(struct bpf_sock *sk, __u64 socket)
{
	struct seat *seat = seat_for(socket);
	__u64 last = seat ? *(volatile __u64 *)&seat->holder : 0;
	bool vacant = !last || (last & SEAT_LEFT && bpf_ktime_get_coarse_ns() >= (last & ~SEAT_LEFT) + SEAT_REST);

	if (!seat || !vacant || __sync_val_compare_and_swap(&seat->holder, last, socket) != last)
		return store_flow(sk);
	seat->flow = (struct flow){};
	return &seat->flow;
}

// No hook tells when a closed socket has sent its last packet. So if it still needs its flow,
// that moves to the storage. If there is no memory for that, the seat stays taken for good.
static __always_inline void leave_seat(struct bpf_sock *sk, __u64 socket, bool needed)
{
	struct seat *seat = seat_for(socket);
	struct flow *stored;

	if (!seat || seat->holder != socket)
		return;
	if (needed) {
		if (!(stored = store_flow(sk)))
			return;
		*stored = seat->flow;
	}
	// The exchange also orders the write above, for a packet that arrives meanwhile.
	__sync_lock_test_and_set(&seat->holder, SEAT_LEFT | bpf_ktime_get_coarse_ns());
}
