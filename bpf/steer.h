// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// The types and maps that the programs of steer.c share with the agent.

#pragma once

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

// An IPv6 address, or an IPv4 address mapped into one.
struct address {
	__be32 words[4];
};

// One direction of a connection. Ports are in host order.
struct tuple {
	struct address src, dst;
	__u16 sport, dport;
};

enum selection_flag {
	SELECTION_OPEN = 1 << 0,       // a child may belong to another function
	SELECTION_WAITING = 1 << 1,    // the agent cannot tell yet whose this is
	SELECTION_DENY = 1 << 2,       // onAgentDown: deny
	SELECTION_CONTAINER = 1 << 3,  // its parent is a pod
	SELECTION_ONLY_PORTS = 1 << 4, // LIST_ONLY_PORTS is not empty
	SELECTION_ONLY_CIDRS = 1 << 5, // LIST_ONLY_CIDRS is not empty
};

struct selection {
	__u64 function; // 0: not selected
	__u32 filter;   // which destination lists apply
	enum selection_flag flags;
};

struct cgroup_entry {
	struct selection own;
	struct selection newborn; // for a child that no agent is there to classify
};

enum list {
	LIST_SKIP_PORTS,
	LIST_SKIP_CIDRS,
	LIST_ONLY_PORTS,
	LIST_ONLY_CIDRS,
};

struct destination {
	__u32 prefix_bits; // of all that follows
	__u32 filter;
	enum list list;
	__u32 ipv4;           // so that ::/0 covers no mapped address
	struct address value; // a port takes the first word
};

// What the kernel did with traffic that the agent never saw.
enum tally_kind {
	TALLY_DIRECT,       // no agent ran
	TALLY_DENIED,       // it could not be guarded, and the policy says deny
	TALLY_UNGUARDABLE,  // its namespace or its packets cannot be steered
	TALLY_QUIC_REFUSED, // a datagram to port 443
	TALLY_RING_FULL,    // a SYN that had to wait for its retransmission
};

struct tally_key {
	__u64 function;
	enum tally_kind kind;
	__u32 unused;
};

// What cannot be steered in a namespace.
enum outage {
	OUTAGE_ALL,
	OUTAGE_IPV6,
};

// Kept with each connecting socket that is, or may be, a function's.
struct flow {
	__u64 netns;
	__u64 steered;
};

enum event_kind {
	EVENT_HELD,         // a function's SYN
	EVENT_UNCLASSIFIED, // a SYN that may be a function's
	EVENT_ABANDONED,    // the socket was closed while its SYN was held
};

struct event {
	__u64 socket, cgroup, netns;
	enum event_kind kind;
	__u32 ifindex, bound_ifindex, mark, tos;
	struct tuple dialled; // as the socket knows it
	struct tuple wire;    // after this namespace's NAT
	__u8 tcp_header[60];
};

struct expected_key {
	__u64 netns;
	struct tuple wire;
	__u32 unused;
};

// These three maps are pinned, and pass from one agent to the next. A change to
// their layout needs a new pinVersion in the loader.

struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, int);
	__type(value, struct flow);
} flows SEC(".maps");

// The cgroups of the agents themselves: more than one during an upgrade.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1024);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, __u64);
	__type(value, __u8);
} agents SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 16384);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, struct tally_key);
	__type(value, __u64);
} tallies SEC(".maps");

// The rest belong to one agent, so that replacing the programs switches them all.

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 65536);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, __u64);
	__type(value, struct cgroup_entry);
} cgroups SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(max_entries, 1 << 20);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, struct destination);
	__type(value, __u8);
} destinations SEC(".maps");

// Namespaces that the agent failed to prepare.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 4096);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, __u64);
	__type(value, enum outage);
} unguardable SEC(".maps");

// A socket of the agent's. The kernel empties the slot when the agent dies.
struct {
	__uint(type, BPF_MAP_TYPE_SOCKMAP);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
} beacon SEC(".maps");

// The listener that waits for each replayed SYN.
struct {
	__uint(type, BPF_MAP_TYPE_SOCKHASH);
	__uint(max_entries, 16384);
	__type(key, struct expected_key);
	__type(value, __u64);
} expected SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 20);
	__type(value, struct event);
} events SEC(".maps");
