// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// What gate.c and arrivals.c both have to know.

#pragma once

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

// The priorities of an arrival that the agent sends on, and of an answer that it gives in a
// server's place. Setting them takes CAP_NET_ADMIN or CAP_NET_RAW.
#define PRIORITY_RELEASED 0x65670001
#define PRIORITY_ANSWER 0x65670002

// An IPv6 address, or an IPv4 address mapped into one.
struct address {
	__be32 words[4];
};

// One direction of a connection. Ports are in host order.
struct tuple {
	struct address src, dst;
	__u16 sport, dport;
};

struct endpoint {
	struct address address;
	__u32 port;
};

struct device_key {
	__u64 netns, ifindex;
};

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

// Kept with each socket that is, or may be, a function's connection. Making a socket's
// storage is costly, so both objects use this one.
struct flow {
	__u64 socket, netns;
	__u32 slot;
	enum flow_state state;
	struct endpoint asked; // what connect() was given
	__u16 asked_early;     // on_dial has noted that, and on_connect has yet to run
	__u16 published;       // it is in `balanced`
	enum speech speech;    // only arrivals.c uses this
};

// This map is pinned: see maps.h for what that demands.
struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, int);
	__type(value, struct flow);
} sockets SEC(".maps");

// The interfaces that have the TC program, and whether IPv6 can be guarded there.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 65536);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, struct device_key);
	__type(value, __u8);
} covered SEC(".maps");

// What connect() was given, by the cookie of each function's socket to which a socket
// load balancer gave another address.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1 << 17);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, __u64);
	__type(value, struct endpoint);
} balanced SEC(".maps");
