// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// The few fields of the kernel's own structures that no helper offers, or that every packet
// needs: with some CPUs' defences against speculation, a helper's call costs a bystander more
// than all the rest. The loader finds their places in the running kernel's BTF.

#pragma once

#include <stdbool.h>

#include <linux/bpf.h>
#include <linux/in.h>

#include <bpf/bpf_helpers.h>

#include <bpf/bpf_core_read.h>

#define NF_INET_LOCAL_OUT 3
#define NFCT_INFOMASK 7UL

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct netns_nf {
	struct nf_hook_entries *hooks_ipv4[NF_INET_LOCAL_OUT + 1], *hooks_ipv6[NF_INET_LOCAL_OUT + 1];
};

struct net {
	__u64 net_cookie;
	struct netns_nf nf;
};

struct nsproxy {
	struct net *net_ns;
};

struct task_struct {
	struct nsproxy *nsproxy;
};

typedef struct {
	struct net *net;
} possible_net_t;

struct net_device {
	possible_net_t nd_net;
};

struct sk_buff {
	struct net_device *dev;
	unsigned long _nfct;
	__u8 ip_summed : 2;
};

struct tcp_options_received {
	__u32 ts_recent;
	__u16 sack_ok : 3, snd_wscale : 4, rcv_wscale : 4;
};

struct kernfs_node {
	__u64 id;
};

struct cgroup {
	struct kernfs_node *kn;
};

struct sock_cgroup_data {
	struct cgroup *cgroup;
};

typedef struct {
	__s64 counter;
} atomic64_t;

struct sock_common {
	atomic64_t skc_cookie;
};

struct sock {
	struct sock_common __sk_common;
	__u8 sk_kern_sock : 1;
	__u16 sk_type, sk_protocol;
	__u32 sk_mark;
	struct sock_cgroup_data sk_cgrp_data;
};

struct inet_sock {
	struct sock sk;
};

struct inet_connection_sock {
	struct inet_sock icsk_inet;
	__u32 icsk_user_timeout;
};

struct tcp_sock {
	struct inet_connection_sock inet_conn;
	__u32 snd_una, snd_nxt, write_seq, rcv_nxt, snd_wnd, rcv_wnd, mss_cache;
	struct tcp_options_received rx_opt;
	bool is_mptcp;
};

#pragma clang attribute pop

#define SOCK_STREAM 1
#define SOCK_RAW 3

// From Linux 6.2 on, a program may view a pointer as the kernel does, and the verifier leaves
// no call behind. Where that cannot be, the loader takes the calls out. It also supplies the
// types' ids: a relocation would fail on any kernel that describes one of them twice.
volatile const bool has_cast;
volatile const __u32 tcp_sock_id, sk_buff_id;
extern void *bpf_rdonly_cast(const void *pointer, __u32 type) __ksym;
#define CAST(pointer, type) ((struct type *)bpf_rdonly_cast(pointer, type##_id))

static __always_inline struct sock *sock_of(struct tcp_sock *tp)
{
	return &tp->inet_conn.icsk_inet.sk;
}

// Returns NULL unless the socket is a whole one of TCP.
static __always_inline struct tcp_sock *as_tcp(struct bpf_sock *sk)
{
	struct tcp_sock *tp;

	if (!sk || sk->state == BPF_TCP_TIME_WAIT || sk->state == BPF_TCP_NEW_SYN_RECV)
		return NULL;
	tp = has_cast ? CAST(sk, tcp_sock) : bpf_skc_to_tcp_sock(sk);
	return tp && sock_of(tp)->sk_type == SOCK_STREAM && sock_of(tp)->sk_protocol == IPPROTO_TCP ? tp : NULL;
}

// Returns 0 if nobody has asked for the socket's cookie yet.
static __always_inline __u64 cookie_of(struct tcp_sock *tp)
{
	return sock_of(tp)->__sk_common.skc_cookie.counter;
}

static __always_inline __u64 give_cookie(struct __sk_buff *skb, struct tcp_sock *tp)
{
	return cookie_of(tp) ?: bpf_get_socket_cookie(skb);
}

static __always_inline __u64 cgroup_of_socket(struct tcp_sock *tp)
{
	return sock_of(tp)->sk_cgrp_data.cgroup->kn->id;
}

// Returns the namespace of the packet's device, which is not always its socket's.
static __always_inline struct net *net_of(struct __sk_buff *skb)
{
	return has_cast ? CAST(skb, sk_buff)->dev->nd_net.net : BPF_CORE_READ((struct sk_buff *)skb, dev, nd_net.net);
}

// Returns its cookie. These programs have bpf_get_netns_cookie only from Linux 6.15 on.
static __always_inline __u64 netns_of(struct __sk_buff *skb)
{
	struct net *net = net_of(skb);

	return has_cast ? net->net_cookie : BPF_CORE_READ(net, net_cookie);
}

// Reports whether netfilter sees what is sent in a namespace. Connection tracking and NAT
// cannot be on without that.
static __always_inline bool is_filtered(struct net *net)
{
	return BPF_CORE_READ(net, nf.hooks_ipv4[NF_INET_LOCAL_OUT]) || BPF_CORE_READ(net, nf.hooks_ipv6[NF_INET_LOCAL_OUT]);
}

// Reports whether connection tracking has an entry for the packet.
static __always_inline bool is_tracked(struct __sk_buff *skb)
{
	return BPF_CORE_READ((struct sk_buff *)skb, _nfct) & ~NFCT_INFOMASK;
}

static __always_inline bool is_mptcp(struct tcp_sock *tp)
{
	return bpf_core_field_exists(tp->is_mptcp) && BPF_CORE_READ_BITFIELD(tp, is_mptcp);
}

// The kernel's own sockets, such as those of Multipath TCP, never meet on_release.
static __always_inline bool meets_release(struct tcp_sock *tp)
{
	return !BPF_CORE_READ_BITFIELD(sock_of(tp), sk_kern_sock);
}
