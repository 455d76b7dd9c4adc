// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// The types and maps that the programs of gate.c share with the agent.

#pragma once

#include <linux/bpf.h>
#include <linux/if_ether.h>

#include <bpf/bpf_helpers.h>

#include "flow.h"

#define SLOTS (1 << 17)
#define RING_SIZE (4 << 20)

enum selection_flag {
	SELECTION_OPEN = 1 << 0,       // a child may belong to another function
	SELECTION_WAITING = 1 << 1,    // the agent cannot tell yet whose this is
	SELECTION_DENY = 1 << 2,       // onAgentDown: deny
	SELECTION_CONTAINER = 1 << 3,  // its parent is a pod
	SELECTION_ONLY_PORTS = 1 << 4, // LIST_ONLY_PORTS is not empty
	SELECTION_ONLY_CIDRS = 1 << 5, // LIST_ONLY_CIDRS is not empty
	SELECTION_SKIPS = 1 << 6,      // LIST_SKIP_PORTS or LIST_SKIP_CIDRS is not empty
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
	TALLY_UNGUARDABLE,  // its namespace or its packets cannot be guarded
	TALLY_QUIC_REFUSED, // a datagram to port 443
	TALLY_RING_FULL,    // a segment that had to wait for its retransmission
};

struct tally_key {
	__u64 function;
	enum tally_kind kind;
	__u32 unused;
};

// What cannot be guarded in a namespace.
enum outage {
	OUTAGE_ALL,
	OUTAGE_IPV6,
};

enum mode {
	MODE_HOLD,     // bytes from `next` on go to the agent
	MODE_FREE,     // all passes, for good
	MODE_LOST,     // all passes, until a request lets it be adopted again
	MODE_RELAYED,  // both ends talk to the agent's sockets
	MODE_DOOMED,   // its next packet resets it
	MODE_ANSWERED, // the agent has answered in the server's place, and gets all that either end sends
};

// What the agent asks of the kernel for one connection.
enum wish {
	WISH_COPIES = 1 << 0,   // copy the server's bytes from `wanted` on
	WISH_BRIEF = 1 << 1,    // one response is due: if it has a length, its head will do
	WISH_PROMPT = 1 << 2,   // wake the agent for each copy
	WISH_ACKS = 1 << 3,     // report the acknowledgements of both ends
	WISH_GREETING = 1 << 4, // freeze if the server begins with HTTP/2's SETTINGS
	WISH_MIDWAY = 1 << 5,   // the bytes at `next` are not a new request, so deny spares them
	WISH_ANSWERED = 1 << 6, // the server has had no byte from `next` on, so it is reset there
};

// Where the agent finds a connection's state.
enum origin {
	ORIGIN_HANDSHAKE, // nothing has been said yet
	ORIGIN_ADOPTION,  // `next` is a guess at the start of a request
	ORIGIN_NOTES,     // in the notes
	ORIGIN_TORN,      // nowhere: an agent died while it wrote them
};

// In a slot's `passed`, this bit keeps the server's further bytes from the function.
#define FROZEN (1ULL << 32)

// A guarded connection. The kernel claims a slot, and only the agent frees it.
struct slot {
	__u64 socket;   // the cookie, or 0 if the slot is free
	__u64 function; // whose usage it counts in
	__u64 netns;
	__u64 passed;   // the end of the server's bytes that were let through
	__u32 next;     // the function's first byte that is not allowed yet
	__u32 wanted;   // the server's first byte that the agent has to see
	enum mode mode;
	enum wish wishes;
	enum origin origin;
	__u32 counted;  // it still counts as open
	__u32 orphaned; // the function has closed its socket
	__u32 watched;  // the kernel may miss its end, so the agent checks that it is open
	__u64 notes[4]; // the agent's own
};

// What one function has of the slots and the ring.
struct usage {
	__u64 open;
	__u64 queued; // bytes put in a crowded ring, until it is read as far as queued_until
	__u64 queued_until;
};

struct globals {
	__u32 asleep; // the ring's reader has to be woken
	__u32 open;   // slots that count as open
	__u32 relays; // at least as many as there are
};

enum record_kind {
	RECORD_SYN,          // a function's SYN, held
	RECORD_UNCLASSIFIED, // a SYN that may be a function's, held
	RECORD_UNCOVERED,    // the header of a request to adopt, whose interface is not ready
	RECORD_HELD,         // the function's segment, held
	RECORD_ACK,          // the function's segment, which has passed
	RECORD_COPY,         // the server's segment, which has passed
	RECORD_WITHHELD,     // the server's segment, dropped for a takeover
	// These have no frame.
	RECORD_CLOSED, // the slot can be freed
	RECORD_LIMIT,  // a connection was one too many
};

// The function's socket, as far as a takeover has to know it.
struct tcp_state {
	__u32 snd_una, rcv_nxt, snd_wnd, rcv_wnd, ts_recent, user_timeout;
	__u16 mss;
	__u8 snd_wscale, rcv_wscale, sack, state;
};

// A record in the ring. The first `copied` bytes of the frame follow it.
struct record {
	__u64 socket, cgroup, netns;
	__u32 slot;
	enum record_kind kind;
	__u32 copied, length;
	__u32 ifindex, mark, priority;
	__u16 link_header, gso_size;
	struct tuple dialled; // as the socket knows it, before any NAT
	struct endpoint asked; // as the function knows it, if a balancer has changed that
	struct tcp_state tcp;
};

// A connection that the agent has taken over. Its two sockets have made-up
// tuples, because the real ones are taken if the server is in the same namespace.
struct relay {
	__u64 netns;
	struct tuple dialled, wire;    // the function's, before and after this namespace's NAT
	struct tuple client, upstream; // the agent's sockets that face the function and the server
	__u32 ifindex, mark, priority; // how the function's packets left
	struct ethhdr link;
	__u16 ended; // a new connection has its tuple
};

enum sender {
	SENDER_FUNCTION,
	SENDER_SERVER,
	SENDER_CLIENT,
	SENDER_UPSTREAM,
};

struct end_key {
	__u64 netns;
	struct tuple tuple;
	__u32 unused;
};

struct end {
	__u64 socket; // the relay's key
	enum sender sender;
	__u32 unused;
};

// These maps are pinned, and pass from one agent to the next. A map whose layout
// or meaning changes needs a new name. The TC programs depend on no others, so
// that they can be replaced one at a time.

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, SLOTS);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, __u32);
	__type(value, struct slot);
} slots SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, __u32);
	__type(value, struct globals);
} globals SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, RING_SIZE);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(value, struct record);
} records SEC(".maps");

// By function.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 65536);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, __u64);
	__type(value, struct usage);
} usages SEC(".maps");

// By the cookie of the function's socket.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, SLOTS / 2);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, __u64);
	__type(value, struct relay);
} relays SEC(".maps");

// Each tuple that a relay's packets may have: four, and two more under NAT.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 2 * SLOTS);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, struct end_key);
	__type(value, struct end);
} ends SEC(".maps");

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

static __always_inline struct globals *shared(void)
{
	__u32 only = 0;

	return bpf_map_lookup_elem(&globals, &only);
}

static __always_inline void tally(__u64 function, enum tally_kind kind)
{
	struct tally_key key = {.function = function, .kind = kind};
	__u64 zero = 0, *count;

	bpf_map_update_elem(&tallies, &key, &zero, BPF_NOEXIST);
	count = bpf_map_lookup_elem(&tallies, &key);
	if (count)
		__sync_fetch_and_add(count, 1);
}
