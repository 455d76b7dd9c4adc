package doctor

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"github.com/vishvananda/netlink"

	"egress-guard/loader"
)

// A markUse is the mark bits that one of another program's rules sets or tests.
type markUse struct {
	where string
	bits  uint32
}

func checkMark(mark uint32, namespaces []namespace) Finding {
	if bits.OnesCount32(mark) != 1 {
		return failed(fmt.Errorf("--mark %#x is not a single bit; use one such as %#x", mark, loader.DefaultMark))
	}
	var taken uint32
	clashes, err := survey(namespaces, func() (clashes []string, _ error) {
		routed, err1 := routingUses()
		filtered, err2 := nftablesUses()
		for _, use := range slices.Concat(routed, filtered) {
			taken |= use.bits
			if use.bits&mark != 0 && !slices.Contains(clashes, use.where) {
				clashes = append(clashes, use.where)
			}
		}
		return clashes, errors.Join(err1, err2)
	})
	if len(clashes) > 0 {
		fix := "every bit is in use: give --mark one that local TCP traffic never carries"
		if taken != math.MaxUint32 {
			fix = fmt.Sprintf("run with a free bit, such as --mark %#x", 1<<(bits.Len32(^taken)-1))
		}
		return Finding{Result: Warn, Detail: fmt.Sprintf("%#x is also used by %s", mark, some(clashes)), Fix: fix}
	}
	if err != nil {
		return Finding{
			Result: Warn,
			Detail: fmt.Sprintf("some rules cannot be read: %v", err),
			Fix:    fmt.Sprintf("look for the mark %#x in 'ip rule' and 'nft list ruleset'", mark),
		}
	}
	return ok("no other routing or nftables rule uses %#x", mark)
}

// claimed returns the bits that a value under a mask lays claim to. A program
// that takes the whole mark has use only for the bits of its value.
func claimed(value, mask uint32) uint32 {
	if mask == math.MaxUint32 {
		return value
	}
	return value | mask
}

func routingUses() ([]markUse, error) {
	rules, err := netlink.RuleList(netlink.FAMILY_ALL)
	var uses []markUse
	for _, rule := range rules {
		if rule.Mask != nil && rule.Table != loader.LegacyRouteTable {
			uses = append(uses, markUse{fmt.Sprintf("ip rule %d", rule.Priority), claimed(rule.Mark, *rule.Mask)})
		}
	}
	return uses, err
}

func nftablesUses() ([]markUse, error) {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return nil, err
	}
	defer conn.CloseLasting() //nolint:errcheck // it was only read from
	chains, err := conn.ListChains()
	var uses []markUse
	for _, chain := range chains {
		if chain.Table.Name == loader.NFTable {
			continue
		}
		rules, rulesErr := conn.GetRules(chain.Table, chain)
		if rulesErr != nil {
			err = rulesErr
		}
		for _, rule := range rules {
			uses = append(uses, markUse{"nftables chain " + chain.Table.Name + " " + chain.Name, markBits(rule.Exprs)})
		}
	}
	return uses, err
}

// markBits returns the packet mark bits that a rule sets or tests, whether nft
// or iptables-nft wrote it.
func markBits(rule []expr.Any) (used uint32) {
	loaded := false // whether the register holds the packet's mark
	var constant uint32
	for _, e := range rule {
		switch e := e.(type) {
		case *expr.Meta:
			if e.Key == expr.MetaKeyMARK && e.SourceRegister {
				used |= constant
			}
			loaded = e.Key == expr.MetaKeyMARK && !e.SourceRegister
		case *expr.Immediate:
			loaded, constant = false, word(e.Data, 0)
		case *expr.Bitwise:
			// A test keeps the few bits that it wants; a change keeps all others.
			if mask := word(e.Mask, 0); loaded && bits.OnesCount32(mask) > 16 {
				used |= ^mask | word(e.Xor, 0)
			} else if loaded {
				used |= mask | word(e.Xor, 0)
			}
		case *expr.Cmp:
			if loaded {
				used |= word(e.Data, 0)
			}
		case *expr.Match:
			used |= xtablesBits(e.Name, e.Info)
		case *expr.Target:
			used |= xtablesBits(e.Name, e.Info)
		default:
			loaded = false
		}
	}
	return used
}

// xtablesBits reads the mark match and the MARK target: a value, then a mask.
func xtablesBits(name string, info xt.InfoAny) uint32 {
	data, ok := info.(*xt.Unknown)
	if !ok || !strings.EqualFold(name, "mark") {
		return 0
	}
	return claimed(word(*data, 0), word(*data, 1))
}

func word(data []byte, index int) uint32 {
	if len(data) < 4*(index+1) {
		return 0
	}
	return binary.NativeEndian.Uint32(data[4*index:])
}
