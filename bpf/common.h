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
