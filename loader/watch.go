package loader

import (
	"errors"
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// watcher listens for the changes to a namespace that can break its hooks.
type watcher struct{ conns []*netlink.Conn }

// watch subscribes in the calling thread's namespace. While that lacks our output chain, which
// untracks tells, any change to nftables may be the one that calls for it.
func watch(damaged func(), untracks func() bool) (*watcher, error) {
	w := &watcher{}
	for _, source := range []struct {
		family  int
		groups  []uint32
		harmful func(netlink.Message) bool
	}{
		{unix.NETLINK_ROUTE, []uint32{unix.RTNLGRP_LINK, unix.RTNLGRP_TC}, harmsInterfaces},
		{unix.NETLINK_NETFILTER, []uint32{unix.NFNLGRP_NFTABLES}, func(m netlink.Message) bool { return !untracks() || harmsNotrack(m) }},
	} {
		var config netlink.Config
		for _, group := range source.groups {
			config.Groups |= 1 << (group - 1)
		}
		conn, err := netlink.Dial(source.family, &config)
		if err != nil {
			w.close()
			return nil, fmt.Errorf("watch the namespace: %w", err)
		}
		w.conns = append(w.conns, conn)
		go func() {
			for {
				messages, err := conn.Receive()
				lost := errors.Is(err, unix.ENOBUFS)
				if err != nil && !lost {
					return // closed
				}
				if lost || slices.ContainsFunc(messages, source.harmful) {
					damaged()
				}
			}
		}()
	}
	return w, nil
}

func (w *watcher) close() {
	for _, conn := range w.conns {
		_ = conn.Close()
	}
}

func harmsInterfaces(m netlink.Message) bool {
	switch m.Header.Type {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK, unix.RTM_DELQDISC, unix.RTM_NEWTFILTER, unix.RTM_DELTFILTER:
		return true
	}
	return false
}

func harmsNotrack(m netlink.Message) bool {
	// kube-proxy deletes rules all day, but not in the inet family.
	switch m.Header.Type & 0xff {
	case unix.NFT_MSG_DELTABLE, unix.NFT_MSG_DELCHAIN, unix.NFT_MSG_DELRULE:
		return len(m.Data) > 0 && m.Data[0] == unix.NFPROTO_INET
	}
	return false
}
