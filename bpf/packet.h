// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Reads the addresses and ports of a packet, for steer.c.

#pragma once

#include <stdbool.h>

#include <linux/if_ether.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "steer.h"

#include <bpf/bpf_endian.h>

struct packet {
	struct tuple tuple;
	__u32 transport_offset;
	__u8 protocol, tos;
};

static __always_inline struct address mapped(__be32 ipv4)
{
	return (struct address){{0, 0, bpf_htonl(0xffff), ipv4}};
}

static __always_inline bool is_mapped(struct address a)
{
	return !a.words[0] && !a.words[1] && a.words[2] == bpf_htonl(0xffff);
}

// Context fields can only be read a word at a time.
#define ADDRESS(field) ((struct address){{(field)[0], (field)[1], (field)[2], (field)[3]}})

static __always_inline bool is_ipv4(const struct __sk_buff *skb)
{
	return skb->protocol == bpf_htons(ETH_P_IP);
}

static __always_inline bool parse(struct __sk_buff *skb, __u32 offset, struct packet *p)
{
	__be16 ports[2];

	if (is_ipv4(skb)) {
		struct iphdr ip;
		if (bpf_skb_load_bytes(skb, offset, &ip, sizeof(ip)) || ip.frag_off & bpf_htons(0x1fff))
			return false;
		p->tuple.src = mapped(ip.saddr);
		p->tuple.dst = mapped(ip.daddr);
		p->transport_offset = offset + ip.ihl * 4;
		p->protocol = ip.protocol;
		p->tos = ip.tos;
	} else if (skb->protocol == bpf_htons(ETH_P_IPV6)) {
		struct ipv6hdr ip;
		if (bpf_skb_load_bytes(skb, offset, &ip, sizeof(ip)))
			return false;
		p->tuple.src = ADDRESS(ip.saddr.s6_addr32);
		p->tuple.dst = ADDRESS(ip.daddr.s6_addr32);
		p->transport_offset = offset + sizeof(ip);
		p->protocol = ip.nexthdr;
		p->tos = ip.priority << 4 | ip.flow_lbl[0] >> 4;
	} else {
		return false;
	}
	if (bpf_skb_load_bytes(skb, p->transport_offset, ports, sizeof(ports)))
		return false;
	p->tuple.sport = bpf_ntohs(ports[0]);
	p->tuple.dport = bpf_ntohs(ports[1]);
	return true;
}

// Finds the socket that would receive this tuple here. The caller releases it.
static __always_inline struct bpf_sock *receiver(struct __sk_buff *skb, const struct tuple *t)
{
	struct bpf_sock_tuple key = {};

	if (is_ipv4(skb)) {
		key.ipv4.saddr = t->src.words[3];
		key.ipv4.daddr = t->dst.words[3];
		key.ipv4.sport = bpf_htons(t->sport);
		key.ipv4.dport = bpf_htons(t->dport);
		return bpf_skc_lookup_tcp(skb, &key, sizeof(key.ipv4), BPF_F_CURRENT_NETNS, 0);
	}
	__builtin_memcpy(key.ipv6.saddr, &t->src, sizeof(t->src));
	__builtin_memcpy(key.ipv6.daddr, &t->dst, sizeof(t->dst));
	key.ipv6.sport = bpf_htons(t->sport);
	key.ipv6.dport = bpf_htons(t->dport);
	return bpf_skc_lookup_tcp(skb, &key, sizeof(key.ipv6), BPF_F_CURRENT_NETNS, 0);
}
