// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// The types and maps that the programs of arrivals.c share with the agent.

#pragma once

#include <stdbool.h>

#include "flow.h"

#define EVENTS_SIZE (4 << 20)
#define MAX_NAME 255

// The inbound direction of an accepted connection. The addresses alone do not identify it,
// because containers reuse them. The socket does not either, because the first data can
// arrive while there is only the listener.
struct inbound {
	__u64 cgroup;
	struct tuple tuple;
	__u32 unused;
};

enum treatment {
	TREAT_USUAL,    // hold its segments while an unread call is expected
	TREAT_UNHELD,   // never hold them
	TREAT_REFUSING, // hold them all, acknowledgements too
	TREAT_REFUSED,  // drop them all, and report their headers
};

// What the agent wants of one flow.
struct order {
	__u32 from, length; // bytes that pass without a copy, such as the rest of a body
	enum treatment treatment;
};

// The function that a selected cgroup belongs to.
struct owner {
	__u32 function;
	__u32 ignores;  // arrivals: ignore
	__u32 inherits; // traces: inherited
};

struct function {
	__u64 arrivals; // changes with each segment that brings it bytes
	__u64 queued;   // bytes put in a crowded ring, until it is read as far as queued_until
	__u64 queued_until;
};

struct control {
	__u32 asleep; // the ring's reader has to be woken
	__u32 acting; // this agent is the one that charges
	// Arrivals are held while these two differ. The kernel counts the sends that it
	// has reported, and the agent says up to which one no call is to be expected.
	__u32 sends, settled;
	__u64 woken;  // when the agent was first needed since it last read, or 0
	__u32 lapsed; // segments have passed because it did not answer
	__u32 lost;   // some of those are not in the ring
	__u32 orders; // at least as many as there are
};

enum event_kind {
	EVENT_PASSED,   // a segment for the function, which has it
	EVENT_HELD,     // one that it gets only if the agent sends it on
	EVENT_RESPONSE, // a segment from the function
	EVENT_SEND,     // the start of a struct send
};

// A record in the ring. The first `copied` bytes of the IP packet follow it.
struct event {
	enum event_kind kind;
	__u32 function;
	__u64 cgroup, netns;
	__u32 copied, length;
	__u32 rcv_nxt, snd_nxt, write_seq;
	struct tuple tuple; // of the flow, as the function's socket knows it
	bool connected; // the three numbers are a socket's, and not guesses for a listener
	bool checked;   // the checksum needs no test
};

struct send {
	struct event event;
	__u64 bytes;
	bool tunnelled;
	__u8 name_length;
	__u8 name[MAX_NAME];
};

enum role { ROLE_UNKNOWN, ROLE_SERVER, ROLE_CLIENT };

// Kept with each socket on which a function speaks TLS.
struct dialogue {
	__u64 arrivals, reported_at; // as of the last report
	__u64 bytes;                 // since then
	__u32 sent;                  // the end of the bytes that are counted
	bool tunnelled;
	__u8 name_length;
	__u8 name[MAX_NAME];
};

// Of the maps in this file, only this one is pinned: a server's name is said once, and
// must outlive the agent.
struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, int);
	__type(value, struct dialogue);
} dialogues SEC(".maps");

// Accepted sockets inherit their listener's role. One that was seen to connect needs none.
struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC | BPF_F_CLONE);
	__type(key, int);
	__type(value, enum role);
} roles SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, EVENTS_SIZE);
	__type(value, struct send);
} events SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__uint(map_flags, BPF_F_MMAPABLE);
	__type(key, __u32);
	__type(value, struct control);
} controls SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1 << 16);
	__type(key, struct inbound);
	__type(value, struct order);
} orders SEC(".maps");

// By cgroup. The deepest one decides.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1 << 16);
	__type(key, __u64);
	__type(value, struct owner);
} owners SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1 << 16);
	__type(key, __u32);
	__type(value, struct function);
} functions SEC(".maps");
