// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Carries the packets of a connection that the agent has taken over.
//
//	function ◀──▶ client socket   (agent)   upstream socket ◀──▶ server
//
// The agent's two sockets send and receive on lo, untracked. Their packets are
// given the real tuple here, and put where the real end's would have been.

#pragma once

#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

#include "kernel.h"
#include "maps.h"
#include "packet.h"

// A packet that has been given the real tuple carries one of these as its tc_index.
// Nothing else tells it from one of the real end's.
#define TO_FUNCTION 0xe9f1
#define TO_SERVER 0xe9f2

// The mark bit that hides a packet on lo from connection tracking.
volatile const __u32 untracked_mark;

// Folds a ones' complement sum of up to 48 bits.
static __always_inline __u16 fold(__u64 sum)
{
	sum = (sum & 0xffff) + (sum >> 16 & 0xffff) + (sum >> 32);
	sum = (sum & 0xffff) + (sum >> 16);
	return sum + (sum >> 16);
}

// Returns what other addresses add to a checksum.
static __always_inline __u32 address_diff(const struct tuple *from, const struct tuple *to)
{
	__u64 sum = 0;

#pragma unroll
	for (int i = 0; i < 4; i++)
		sum += (__u64)~from->src.words[i] + ~from->dst.words[i] + to->src.words[i] + to->dst.words[i];
	return fold(sum);
}

// Writes an IPv4 packet's new addresses, which add `diff` to its checksum, and its new ports.
static __always_inline bool store_ipv4(struct __sk_buff *skb, const struct packet *p, const struct tuple *to, __be32 ports, __u32 diff)
{
	__u32 at = p->network + offsetof(struct iphdr, ttl);
	struct {
		__u8 ttl, protocol;
		__sum16 check;
		__be32 src, dst, ports;
	} tail = {.src = to->src.words[3], .dst = to->dst.words[3], .ports = ports};

	if (!load_header(skb, at, &tail, 4))
		return false;
	tail.check = ~fold((__u16)~tail.check + diff);
	if (at + sizeof(tail) == p->transport + sizeof(ports)) // the header has no options
		return !bpf_skb_store_bytes(skb, at, &tail, sizeof(tail), 0);
	return !bpf_skb_store_bytes(skb, at, &tail, sizeof(tail) - sizeof(ports), 0) &&
	       !bpf_skb_store_bytes(skb, p->transport, &ports, sizeof(ports), 0);
}

// The same for IPv6. There no header checksum makes up for the addresses, so a sum that the
// card has made must follow them.
static __always_inline bool store_ipv6(struct __sk_buff *skb, const struct packet *p, const struct tuple *to, __be32 ports)
{
	return !bpf_skb_store_bytes(skb, p->network + offsetof(struct ipv6hdr, saddr), to, 2 * sizeof(struct address), BPF_F_RECOMPUTE_CSUM) &&
	       !bpf_skb_store_bytes(skb, p->transport, &ports, sizeof(ports), 0);
}

// Gives a packet another tuple. A failure leaves it unfit to be sent. To write to the packet
// directly would have the kernel make each packet writable first, a bystander's too.
static __always_inline bool rewrite(struct __sk_buff *skb, const struct packet *p, const struct tuple *to)
{
	const struct tuple *from = &p->tuple;
	__u32 check = p->transport + offsetof(struct tcp_header, check), diff = address_diff(from, to);
	union {
		__be16 each[2];
		__be32 both;
	} old_ports = {{bpf_htons(from->sport), bpf_htons(from->dport)}}, ports = {{bpf_htons(to->sport), bpf_htons(to->dport)}};

	if (bpf_l4_csum_replace(skb, check, 0, diff, BPF_F_PSEUDO_HDR) || bpf_l4_csum_replace(skb, check, old_ports.both, ports.both, sizeof(ports)))
		return false;
	return is_ipv4(skb) ? store_ipv4(skb, p, to, ports.both, diff) : store_ipv6(skb, p, to, ports.both);
}

// Sends a packet to an interface with the given link header. The kernel takes
// that off again if the interface has none.
static __always_inline int deliver(struct __sk_buff *skb, const struct packet *p, struct ethhdr *link, __u32 ifindex, __u64 flags)
{
	link->h_proto = skb->protocol;
	if ((!p->network && bpf_skb_change_head(skb, ETH_HLEN, 0)) || bpf_skb_store_bytes(skb, 0, link, ETH_HLEN, 0))
		return TC_ACT_SHOT; // out of memory: TCP sends it again
	return bpf_redirect(ifindex, flags);
}

static __always_inline struct ethhdr link_back(const struct ethhdr *link)
{
	struct ethhdr back = {};

	__builtin_memcpy(back.h_dest, link->h_source, ETH_ALEN);
	__builtin_memcpy(back.h_source, link->h_dest, ETH_ALEN);
	return back;
}

// Gives a packet the tuple and the way that its sender's packets must take.
static __always_inline int turn(struct __sk_buff *skb, const struct packet *p, const struct relay *relay, enum sender sender)
{
	bool local = relay->ifindex == LOOPBACK_IFINDEX;
	struct ethhdr link = {}; // lo's address is all zeroes
	__u32 ifindex = LOOPBACK_IFINDEX;
	struct tuple to;

	skb->mark = untracked_mark;
	if (sender == SENDER_FUNCTION || sender == SENDER_SERVER) {
		to = reversed(sender == SENDER_FUNCTION ? &relay->client : &relay->upstream);
	} else if (sender == SENDER_CLIENT) {
		// From outside it is tracked, so that a stateful firewall sees both sides of
		// what the function says, and NAT is undone. On lo it stays untracked.
		to = reversed(local ? &relay->dialled : &relay->wire);
		link = link_back(&relay->link);
		skb->tc_index = TO_FUNCTION;
	} else {
		to = relay->wire;
		link = relay->link;
		skb->tc_index = TO_SERVER;
		skb->priority = relay->priority;
	}
	if (!rewrite(skb, p, &to))
		return TC_ACT_SHOT;

	if (sender == SENDER_CLIENT || sender == SENDER_UPSTREAM) {
		if (local)
			return TC_ACT_UNSPEC; // its route already ends here
		ifindex = relay->ifindex;
		skb->mark = sender == SENDER_UPSTREAM ? relay->mark : 0;
	}
	return deliver(skb, p, &link, ifindex, sender == SENDER_UPSTREAM ? 0 : BPF_F_INGRESS);
}

static __always_inline bool is_answer(struct __sk_buff *skb, struct bpf_sock *sk)
{
	return skb->priority == PRIORITY_ANSWER && sk && (sk = bpf_sk_fullsock(sk)) && sk->type == SOCK_RAW;
}

// Has the function receive an answer, which the agent has sent by the function's own interface.
static __always_inline int send_back(struct __sk_buff *skb, __u32 link_header)
{
	struct packet p = {.network = link_header};
	struct ethhdr link = {};

	skb->tc_index = TO_FUNCTION;
	skb->priority = 0;
	if (link_header)
		return bpf_redirect(skb->ifindex, BPF_F_INGRESS);
	return deliver(skb, &p, &link, skb->ifindex, BPF_F_INGRESS);
}

// The key of the relay that a packet last had, by the sum of its ports. `ends` is so large
// that each lookup there misses the CPU's caches. A wrong hint only costs that lookup.
__u64 relay_hints[4096];

// Returns the hinted relay, if the packet is its server's or comes from one of its sockets.
// No other relay can have those tuples: the SYN of a new connection ends the old relay, and
// the agent makes up no tuple that is still in `ends`.
static __always_inline struct relay *follow_hint(__u64 hint, const struct end_key *key, enum sender *sender)
{
	struct relay *relay = hint ? bpf_map_lookup_elem(&relays, &hint) : NULL;
	struct tuple back = reversed(&key->tuple);

	if (!relay || relay->ended || relay->netns != key->netns)
		return NULL;
	if (same_tuple(&back, &relay->wire))
		*sender = SENDER_SERVER;
	else if (same_tuple(&key->tuple, &relay->client))
		*sender = SENDER_CLIENT;
	else if (same_tuple(&key->tuple, &relay->upstream))
		*sender = SENDER_UPSTREAM;
	else
		return NULL;
	return relay;
}

// Finds the relay of a packet whose socket has no flow that tells.
static __always_inline struct relay *find_relay(struct __sk_buff *skb, __u32 link_header, struct packet *p, enum sender *sender)
{
	const struct globals *g = shared();
	struct end_key key = {};
	const struct end *end;
	volatile __u64 *hint;
	struct relay *relay;

	if (!g || !g->relays || !parse_tcp(skb, link_header, p))
		return NULL;
	key.netns = netns_of(skb);
	key.tuple = p->tuple;
	hint = &relay_hints[(p->tuple.sport + p->tuple.dport) % (sizeof(relay_hints) / sizeof(*relay_hints))];
	if (!(relay = follow_hint(*hint, &key, sender))) {
		end = bpf_map_lookup_elem(&ends, &key);
		if (end || *hint) // most packets are no relay's, and must not pay for a write
			*hint = end ? end->socket : 0;
		if (!end || !(relay = bpf_map_lookup_elem(&relays, &end->socket)))
			return NULL;
		*sender = end->sender;
	}
	if ((p->flags & (TCP_SYN | TCP_ACK)) == TCP_SYN)
		relay->ended = true;
	return relay->ended ? NULL : relay;
}

// Reports whether a packet with no relay is a relay's socket's, and has met connection
// tracking, as it may until the agent has added its output chain. Then NAT has changed it,
// and whoever got it would answer with a reset.
static __always_inline bool is_diverted(struct __sk_buff *skb, struct bpf_sock *sk, struct tcp_sock *tp, __u32 link_header, struct packet *p)
{
	struct end_key key;
	const struct end *end;
	const struct relay *relay;

	if (sock_of(tp)->sk_mark != untracked_mark || !is_tracked(skb))
		return false;
	if (!parse_tcp(skb, link_header, p))
		return false; // a tunnel has wrapped it, and it is the wrapping that was tracked
	key = (struct end_key){.netns = netns_of(skb)};
	read_dialled(skb, sk, &key.tuple);
	end = bpf_map_lookup_elem(&ends, &key); // others may use the same mark
	if (!end || (end->sender != SENDER_CLIENT && end->sender != SENDER_UPSTREAM))
		return false;
	// A turned packet keeps its socket, and may be tracked on its way to the interface below.
	relay = bpf_map_lookup_elem(&relays, &end->socket);
	return !relay || !same_tuple(&p->tuple, &relay->wire);
}

// The upstream socket has no route or neighbour of its own, so it follows the function's.
static __always_inline void follow_next_hop(struct __sk_buff *skb, const struct packet *p, struct relay *relay)
{
	struct ethhdr link;

	if (relay->ifindex == LOOPBACK_IFINDEX || skb->ifindex == LOOPBACK_IFINDEX)
		return;
	relay->ifindex = skb->ifindex;
	if (p->network && !bpf_skb_load_bytes(skb, 0, &link, sizeof(link)))
		relay->link = link;
}

// Makes a packet a reset with these numbers. The checksum holds only the pseudo-header
// so far, and the device adds the rest.
static __always_inline bool mark_reset(struct __sk_buff *skb, const struct packet *p, __u32 seq, __u32 ack, __u8 flags)
{
	__be32 numbers[2] = {bpf_htonl(seq), bpf_htonl(ack)};

	flags |= TCP_RST;
	return !bpf_skb_store_bytes(skb, p->transport + offsetof(struct tcp_header, seq), numbers, sizeof(numbers), 0) &&
	       !bpf_skb_store_bytes(skb, p->transport + offsetof(struct tcp_header, flags), &flags, sizeof(flags), 0);
}

// Turns a packet of the function's into a reset for each end. The server believes only one
// that has the sequence number at_server.
static __always_inline int reset(struct __sk_buff *skb, struct bpf_sock *sk, const struct packet *p, __u32 at_server)
{
	__u32 check = p->transport + offsetof(struct tcp_header, check);
	__be16 old_size = bpf_htons(skb->len - p->transport), size = bpf_htons(p->payload - p->transport);
	struct ethhdr link = {};
	struct tuple to = p->tuple;
	long failed;

	if (p->flags & TCP_RST)
		return mark_reset(skb, p, at_server, 0, 0) ? TC_ACT_UNSPEC : TC_ACT_SHOT;
	if (is_ipv4(skb)) {
		__be16 old_total = bpf_htons(skb->len - p->network), total = bpf_htons(p->payload - p->network);

		failed = bpf_skb_store_bytes(skb, p->network + offsetof(struct iphdr, tot_len), &total, sizeof(total), 0) ||
			 bpf_l3_csum_replace(skb, p->network + offsetof(struct iphdr, check), old_total, total, sizeof(total));
	} else {
		failed = bpf_skb_store_bytes(skb, p->network + offsetof(struct ipv6hdr, payload_len), &size, sizeof(size), 0);
	}
	if (failed || bpf_skb_change_tail(skb, p->payload, 0) ||
	    bpf_l4_csum_replace(skb, check, old_size, size, BPF_F_PSEUDO_HDR | sizeof(size)) || !mark_reset(skb, p, at_server, 0, 0))
		return TC_ACT_SHOT;
	skb->tc_index = TO_SERVER;
	bpf_clone_redirect(skb, skb->ifindex, 0);

	skb->tc_index = TO_FUNCTION;
	skb->mark = 0;
	if (skb->ifindex == LOOPBACK_IFINDEX) {
		skb->mark = untracked_mark;
		read_dialled(skb, sk, &to);
	}
	to = reversed(&to);
	if ((p->network && bpf_skb_load_bytes(skb, 0, &link, sizeof(link))) || !rewrite(skb, p, &to) ||
	    !mark_reset(skb, p, p->ack, p->seq, TCP_ACK))
		return TC_ACT_SHOT;
	link = link_back(&link);
	return deliver(skb, p, &link, skb->ifindex, BPF_F_INGRESS);
}
