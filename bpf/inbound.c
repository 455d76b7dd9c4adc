// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// The tap behind `traces: received`. It copies the TCP segments that arrive on
// a function's accepted connections to a ring buffer, and lets every packet
// pass. The hook runs before the segment is queued to its socket, so a request
// is in the ring before the function can read it.
//
// Each function has its own instance of the program and of the maps.

#include <stdbool.h>
#include <stddef.h>

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define PASS 1
#define SOCK_STREAM 1

#define RING_SIZE (2 << 20)
// Waking the agent for each request would cost more than the rest together.
// It reads the ring whenever it needs an answer, and is woken only for room.
#define RING_WAKE (RING_SIZE / 32)
// Past this, only what is short or looks like the start of a request is copied.
#define RING_CROWDED (RING_SIZE / 2)
// Past this, nothing is copied: the rest is for saying what was left out.
#define RING_FULL (RING_SIZE / 8 * 7)

#define SHORT_PIECE 256
#define MAX_PIECE 8192
#define MAX_PIECES 8 // 64 KiB, which is all that GRO merges without BIG TCP
#define UNKNOWN_LAG (1 << 30) // a listener expects nothing yet: claim the least
#define MAX_CGROUP_DEPTH 32
#define MAX_IPV6_EXTENSIONS 4

// One direction of a connection. Addresses repeat from one container to the
// next, and the socket is no name either, because the first data can arrive
// while there is only the listener.
struct flow {
	__u64 cgroup;
	__u8 source[16]; // IPv4 is mapped into IPv6
	__u8 destination[16];
	__u16 source_port;
	__u16 destination_port;
	__u32 unused;
};

// A record in the ring. The payload follows if `copied` is set.
struct segment {
	struct flow flow;
	__u32 seq; // of the first payload byte
	__u32 length;
	__u32 expected; // the socket has every byte before this one
	bool opens;
	bool closes;
	bool resets;
	bool copied;
};

// A range of sequence numbers, which may wrap.
struct span {
	__u32 from;
	__u32 length;
};

enum role { ROLE_UNKNOWN, ROLE_SERVER, ROLE_CLIENT };

// Only to put the type into BTF, for bpf2go.
const struct segment *unused_segment __attribute__((unused));

// Segments of which the ring holds no record at all.
__u64 lost;

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, RING_SIZE);
} segments SEC(".maps");

// Accepted sockets inherit their listener's role.
struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC | BPF_F_CLONE);
	__type(key, int);
	__type(value, __u32);
} roles SEC(".maps");

// Bytes that the agent has no use for, such as the rest of a large body.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 4096);
	__type(key, struct flow);
	__type(value, struct span);
} unwanted SEC(".maps");

// Whether a selected cgroup is this function's. The deepest one decides.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 4096);
	__type(key, __u64);
	__type(value, bool);
} owned SEC(".maps");

static __always_inline bool is_owned(struct __sk_buff *skb)
{
	bool ours = false;

	for (int level = 0; level < MAX_CGROUP_DEPTH; level++) {
		__u64 id = bpf_skb_ancestor_cgroup_id(skb, level);
		if (!id)
			break;
		bool *entry = bpf_map_lookup_elem(&owned, &id);
		if (entry)
			ours = *entry;
	}
	return ours;
}

// Fills in the addresses, and returns the offset of the TCP header or 0.
static __always_inline __u32 parse_ip(struct __sk_buff *skb, struct flow *flow)
{
	if (skb->protocol == bpf_htons(ETH_P_IP)) {
		struct iphdr ip;
		if (bpf_skb_load_bytes(skb, 0, &ip, sizeof(ip)))
			return 0;
		flow->source[10] = flow->source[11] = 0xff;
		flow->destination[10] = flow->destination[11] = 0xff;
		__builtin_memcpy(&flow->source[12], &ip.saddr, 4);
		__builtin_memcpy(&flow->destination[12], &ip.daddr, 4);
		return ip.ihl * 4;
	}

	struct ipv6hdr ip;
	if (bpf_skb_load_bytes(skb, 0, &ip, sizeof(ip)))
		return 0;
	__builtin_memcpy(flow->source, &ip.saddr, 16);
	__builtin_memcpy(flow->destination, &ip.daddr, 16);

	__u32 offset = sizeof(ip);
	__u8 next = ip.nexthdr;
	for (int i = 0; i < MAX_IPV6_EXTENSIONS; i++) {
		if (next != IPPROTO_HOPOPTS && next != IPPROTO_ROUTING &&
		    next != IPPROTO_DSTOPTS && next != IPPROTO_FRAGMENT)
			break;
		struct ipv6_opt_hdr extension;
		if (bpf_skb_load_bytes(skb, offset, &extension, sizeof(extension)))
			return 0;
		offset += (extension.hdrlen + 1) * 8;
		next = extension.nexthdr;
	}
	return next == IPPROTO_TCP ? offset : 0;
}

// Whether something listens on the flow's destination. The source stays zero,
// so that the lookup cannot find the connection itself.
static __always_inline bool has_listener(struct __sk_buff *skb, const struct flow *flow)
{
	struct bpf_sock_tuple tuple = {};
	struct bpf_sock *listener;

	if (skb->protocol == bpf_htons(ETH_P_IP)) {
		__builtin_memcpy(&tuple.ipv4.daddr, &flow->destination[12], 4);
		tuple.ipv4.dport = bpf_htons(flow->destination_port);
		listener = bpf_sk_lookup_tcp(skb, &tuple, sizeof(tuple.ipv4), BPF_F_CURRENT_NETNS, 0);
	} else {
		__builtin_memcpy(tuple.ipv6.daddr, flow->destination, 16);
		tuple.ipv6.dport = bpf_htons(flow->destination_port);
		listener = bpf_sk_lookup_tcp(skb, &tuple, sizeof(tuple.ipv6), BPF_F_CURRENT_NETNS, 0);
	}
	if (!listener)
		return false;
	bpf_sk_release(listener);
	return true;
}

static __always_inline enum role find_role(struct __sk_buff *skb, __u32 state,
					   const struct flow *flow)
{
	if (state == BPF_TCP_LISTEN)
		return ROLE_SERVER;
	if (state == BPF_TCP_SYN_SENT)
		return ROLE_CLIENT;
	// The connection is older than this program.
	return has_listener(skb, flow) ? ROLE_SERVER : ROLE_CLIENT;
}

static __always_inline bool is_unwanted(const struct segment *segment)
{
	struct span *span = bpf_map_lookup_elem(&unwanted, &segment->flow);

	return span && (__u64)(segment->seq - span->from) + segment->length <= span->length;
}

// A wrong answer costs room, or makes the agent say that it missed something.
static __always_inline bool starts_with_method(struct __sk_buff *skb, __u32 offset)
{
	__u8 start[3];

	if (bpf_skb_load_bytes(skb, offset, start, sizeof(start)))
		return false;
	for (int i = 0; i < sizeof(start); i++)
		if (start[i] < 'A' || start[i] > 'Z')
			return false;
	return true;
}

static __always_inline bool should_copy(struct __sk_buff *skb, __u32 offset,
					const struct segment *segment, __u64 used)
{
	if (used > RING_FULL || is_unwanted(segment))
		return false;
	return used < RING_CROWDED || segment->length <= SHORT_PIECE ||
	       starts_with_method(skb, offset);
}

// Writes a record with the segment's next `length` bytes, at most `room`,
// which must be a constant power of two.
static __always_inline bool copy_piece(struct __sk_buff *skb, __u32 offset,
				       const struct segment *segment, __u64 length,
				       const __u32 room, __u64 flags)
{
	if (!length)
		return false;
	struct segment *record = bpf_ringbuf_reserve(&segments, sizeof(*record) + room, 0);
	if (!record)
		return false;
	*record = *segment;
	record->length = length;
	record->closes = segment->closes && length == segment->length;

	// The mask changes nothing, but shows the verifier the bounds. The barrier
	// keeps the compiler from noticing that it changes nothing.
	__u64 last = length - 1;
	asm volatile("" : "+r"(last));
	record->copied = !bpf_skb_load_bytes(skb, offset, record + 1, (last & (room - 1)) + 1);
	bpf_ringbuf_submit(record, flags);
	return true;
}

// Copies as much as it can, and leaves `segment` describing the rest.
static __always_inline void copy_payload(struct __sk_buff *skb, __u32 offset,
					 struct segment *segment, __u64 flags)
{
	for (int i = 0; i < MAX_PIECES; i++) {
		__u32 length = segment->length < MAX_PIECE ? segment->length : MAX_PIECE;
		bool copied;

		if (length <= SHORT_PIECE)
			copied = copy_piece(skb, offset, segment, length, SHORT_PIECE, flags);
		else if (length <= 1024)
			copied = copy_piece(skb, offset, segment, length, 1024, flags);
		else if (length <= 2048)
			copied = copy_piece(skb, offset, segment, length, 2048, flags);
		else
			copied = copy_piece(skb, offset, segment, length, MAX_PIECE, flags);
		if (!copied)
			return;

		offset += length;
		segment->seq += length;
		segment->length -= length;
		segment->opens = false;
	}
}

static __always_inline void report(struct __sk_buff *skb, __u32 offset, struct segment *segment)
{
	__u64 used = bpf_ringbuf_query(&segments, BPF_RB_AVAIL_DATA);
	__u64 flags = used + segment->length > RING_WAKE ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP;

	if (segment->length && should_copy(skb, offset, segment, used)) {
		copy_payload(skb, offset, segment, flags);
		if (!segment->length)
			return;
	}
	if (bpf_ringbuf_output(&segments, segment, sizeof(*segment), flags))
		__sync_fetch_and_add(&lost, 1);
}

SEC("cgroup_skb/ingress")
int tap_inbound(struct __sk_buff *skb)
{
	struct bpf_sock *sk = skb->sk;
	if (!sk)
		return PASS;
	sk = bpf_sk_fullsock(sk);
	if (!sk || sk->protocol != IPPROTO_TCP || sk->type != SOCK_STREAM)
		return PASS;

	__u32 *known = bpf_sk_storage_get(&roles, sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
	__u32 role = known ? *known : ROLE_UNKNOWN;
	if (role == ROLE_CLIENT)
		return PASS; // a reply to one of the function's own calls

	struct segment segment = {};
	struct tcphdr tcp;
	__u32 offset = parse_ip(skb, &segment.flow);
	if (!offset || bpf_skb_load_bytes(skb, offset, &tcp, sizeof(tcp))) {
		__sync_fetch_and_add(&lost, 1);
		return PASS;
	}
	segment.flow.cgroup = bpf_skb_cgroup_id(skb);
	segment.flow.source_port = bpf_ntohs(tcp.source);
	segment.flow.destination_port = bpf_ntohs(tcp.dest);

	if (role == ROLE_UNKNOWN) {
		role = find_role(skb, sk->state, &segment.flow);
		if (known)
			*known = role;
		if (role == ROLE_CLIENT)
			return PASS;
	}

	// TCP ignores a SYN on an open connection, and the payload of a reset.
	if (tcp.syn && (tcp.ack || sk->state != BPF_TCP_LISTEN))
		return PASS;
	offset += tcp.doff * 4;
	if (!tcp.rst && offset < skb->len)
		segment.length = skb->len - offset;
	segment.seq = bpf_ntohl(tcp.seq) + tcp.syn;
	struct bpf_tcp_sock *tp = bpf_tcp_sock(sk);
	segment.expected = tp && sk->state != BPF_TCP_LISTEN ? tp->rcv_nxt : segment.seq - UNKNOWN_LAG;
	segment.opens = tcp.syn;
	segment.closes = tcp.fin;
	segment.resets = tcp.rst;

	if (!(segment.length || tcp.syn || tcp.fin || tcp.rst) || !is_owned(skb))
		return PASS;
	if (segment.opens) // the ports may have served an earlier connection
		bpf_map_delete_elem(&unwanted, &segment.flow);
	report(skb, offset, &segment);
	return PASS;
}

char __license[] SEC("license") = "Dual BSD/GPL";
