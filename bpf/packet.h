// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Reads the headers of a packet.

#pragma once

#include <stdbool.h>

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "common.h"

#include <bpf/bpf_endian.h>

#define LOOPBACK_IFINDEX 1
// The link and IP headers end before this. As a mask, it bounds an offset for the verifier.
#define MAX_HEADERS 0x7f

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

// The start of a TCP header. A UDP header has its ports in the same place.
struct tcp_header {
	__be16 sport, dport;
	__be32 seq, ack;
	__u8 words, flags;
	__be16 window;
	__sum16 check;
	__be16 urgent;
};

struct packet {
	struct tuple tuple;
	__u32 network, transport, payload; // offsets
	__u32 seq, end, ack;               // end is the sequence number after the payload
	__u8 protocol, flags;
};

// Compares sequence numbers, which wrap.
static __always_inline bool after(__u32 a, __u32 b)
{
	return (__s32)(a - b) > 0;
}

static __always_inline struct address mapped(__be32 ipv4)
{
	return (struct address){{0, 0, bpf_htonl(0xffff), ipv4}};
}

static __always_inline bool is_mapped(struct address a)
{
	return !a.words[0] && !a.words[1] && a.words[2] == bpf_htonl(0xffff);
}

static __always_inline bool link_local(struct address a)
{
	return (a.words[0] & bpf_htonl(0xffc00000)) == bpf_htonl(0xfe800000);
}

static __always_inline struct tuple reversed(const struct tuple *t)
{
	return (struct tuple){t->dst, t->src, t->dport, t->sport};
}

static __always_inline bool same_tuple(const struct tuple *a, const struct tuple *b)
{
	const __u32 *x = (const __u32 *)a, *y = (const __u32 *)b;
	__u32 differs = 0;

#pragma unroll
	for (__u32 i = 0; i < sizeof(*a) / sizeof(*x); i++)
		differs |= x[i] ^ y[i];
	return !differs;
}

// Context fields can only be read a word at a time.
#define ADDRESS(field) ((struct address){{(field)[0], (field)[1], (field)[2], (field)[3]}})

static __always_inline bool is_ipv4(const struct __sk_buff *skb)
{
	return skb->protocol == bpf_htons(ETH_P_IP);
}

// Copies a header of whole words. It is nearly always in the packet's linear part, where
// that needs no call.
static __always_inline bool load_header(struct __sk_buff *skb, __u64 offset, void *to, const __u32 size)
{
	const __u32 *from = (void *)(long)skb->data + (offset & MAX_HEADERS);

	if (offset > MAX_HEADERS || (void *)from + size > (void *)(long)skb->data_end)
		return !bpf_skb_load_bytes(skb, offset, to, size);
#pragma unroll
	for (__u32 i = 0; i < size / 4; i++)
		((__u32 *)to)[i] = from[i];
	return true;
}

// Reads the IP header, which begins at offset.
static __always_inline bool parse_ip(struct __sk_buff *skb, __u32 offset, struct packet *p)
{
	p->network = offset;
	if (is_ipv4(skb)) {
		struct iphdr ip;
		if (!load_header(skb, offset, &ip, sizeof(ip)) || ip.frag_off & bpf_htons(0x1fff))
			return false;
		p->tuple.src = mapped(ip.saddr);
		p->tuple.dst = mapped(ip.daddr);
		p->transport = offset + ip.ihl * 4;
		p->protocol = ip.protocol;
		return true;
	}

	struct ipv6hdr ip;
	if (skb->protocol != bpf_htons(ETH_P_IPV6) || !load_header(skb, offset, &ip, sizeof(ip)))
		return false;
	p->tuple.src = ADDRESS(ip.saddr.s6_addr32);
	p->tuple.dst = ADDRESS(ip.daddr.s6_addr32);
	p->transport = offset + sizeof(ip);
	p->protocol = ip.nexthdr;
	if (!ip.payload_len && ip.nexthdr == IPPROTO_HOPOPTS) { // BIG TCP's header for the length
		p->transport += 8;
		p->protocol = IPPROTO_TCP;
	}
	return true;
}

static __always_inline bool parse_tcp(struct __sk_buff *skb, __u32 offset, struct packet *p)
{
	struct tcp_header tcp;

	if (!parse_ip(skb, offset, p) || p->protocol != IPPROTO_TCP || !load_header(skb, p->transport, &tcp, sizeof(tcp)))
		return false;
	p->tuple.sport = bpf_ntohs(tcp.sport);
	p->tuple.dport = bpf_ntohs(tcp.dport);
	p->payload = p->transport + (tcp.words >> 4) * 4;
	p->seq = bpf_ntohl(tcp.seq);
	p->end = p->seq + skb->len - p->payload;
	p->ack = bpf_ntohl(tcp.ack);
	p->flags = tcp.flags;
	return true;
}

// Reports whether a segment has bytes from `next` on, or a FIN behind such bytes.
static __always_inline bool goes_past(const struct packet *p, __u32 next)
{
	return (p->end != p->seq || p->flags & TCP_FIN) && after(p->end, next);
}

// Returns a socket's own tuple, which NAT has not touched.
static __always_inline void read_dialled(struct __sk_buff *skb, struct bpf_sock *sk, struct tuple *t)
{
	if (is_ipv4(skb)) {
		t->src = mapped(sk->src_ip4);
		t->dst = mapped(sk->dst_ip4);
		barrier(); // keeps clang from merging these loads with those below
	} else {
		t->src = ADDRESS(sk->src_ip6);
		t->dst = ADDRESS(sk->dst_ip6);
	}
	t->sport = sk->src_port;
	t->dport = bpf_ntohs(sk->dst_port);
}

// Finds the socket that listens at an address here. The caller releases it.
static __always_inline struct bpf_sock *listener_at(struct __sk_buff *skb, const struct address *address, __u16 port)
{
	struct bpf_sock_tuple key = {}; // with no source, it cannot find a connection

	if (is_ipv4(skb)) {
		key.ipv4.daddr = address->words[3];
		key.ipv4.dport = bpf_htons(port);
		return bpf_skc_lookup_tcp(skb, &key, sizeof(key.ipv4), BPF_F_CURRENT_NETNS, 0);
	}
	__builtin_memcpy(key.ipv6.daddr, address, sizeof(*address));
	key.ipv6.dport = bpf_htons(port);
	return bpf_skc_lookup_tcp(skb, &key, sizeof(key.ipv6), BPF_F_CURRENT_NETNS, 0);
}
