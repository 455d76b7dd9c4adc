// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

// Tells whether there is an agent to wait for. Both maps belong to one agent.

#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_helpers.h>

// A socket of the agent's. The kernel empties the slot when the agent dies.
struct {
	__uint(type, BPF_MAP_TYPE_SOCKMAP);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
} beacon SEC(".maps");

// When the agent counts as stalled, unless it has moved this on by then.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__uint(map_flags, BPF_F_MMAPABLE);
	__type(key, __u32);
	__type(value, __u64);
} heartbeat SEC(".maps");

static __always_inline bool beacon_lit(void)
{
	__u32 only = 0;
	struct bpf_sock *sk = bpf_map_lookup_elem(&beacon, &only);

	if (!sk)
		return false;
	bpf_sk_release(sk);
	return true;
}

static __always_inline bool heart_beats(void)
{
	__u32 only = 0;
	const __u64 *until = bpf_map_lookup_elem(&heartbeat, &only);

	return until && bpf_ktime_get_coarse_ns() < *until;
}

static __always_inline bool agent_alive(void)
{
	return heart_beats() && beacon_lit();
}

// An agent that drains has put its beacon out, and is not stalled.
static __always_inline bool agent_stalled(void)
{
	return !heart_beats() && beacon_lit();
}

// The answer of read_clock.
__u64 kernel_time;

// Run once by the agent, whose own clock differs in a time namespace.
SEC("syscall")
int read_clock(void *ctx)
{
	kernel_time = bpf_ktime_get_ns();
	return 0;
}
