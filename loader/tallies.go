package loader

// Tally counts what the kernel did with a function's traffic that no agent saw.
// It survives crashes and upgrades.
type Tally struct {
	Direct      uint64 `json:"direct"`      // connections made while no agent ran
	Denied      uint64 `json:"denied"`      // refused under onAgentDown: deny
	Unguardable uint64 `json:"unguardable"` // connections that could not be steered
	QUICRefused uint64 `json:"quicRefused"` // datagrams to port 443
	RingFull    uint64 `json:"ringFull"`    // SYNs left to their retransmission
}

// Tallies returns the tallies of those functions that have any.
func (d *Datapath) Tallies(functions []string) (map[string]Tally, error) {
	var (
		names   = byID(functions)
		tallies = map[string]Tally{}
		key     steerTallyKey
		count   uint64
	)
	entries := d.objects.Tallies.Iterate()
	for entries.Next(&key, &count) {
		name, ok := names[key.Function]
		if !ok {
			continue
		}
		t := tallies[name]
		switch key.Kind {
		case steerTallyKindTALLY_DIRECT:
			t.Direct = count
		case steerTallyKindTALLY_DENIED:
			t.Denied = count
		case steerTallyKindTALLY_UNGUARDABLE:
			t.Unguardable = count
		case steerTallyKindTALLY_QUIC_REFUSED:
			t.QUICRefused = count
		case steerTallyKindTALLY_RING_FULL:
			t.RingFull = count
		}
		tallies[name] = t
	}
	return tallies, entries.Err()
}

// PruneTallies drops the tallies of all but these functions.
func (d *Datapath) PruneTallies(functions []string) error {
	names := byID(functions)
	return deleteIf(d.objects.Tallies, func(key steerTallyKey, _ uint64) bool {
		_, ok := names[key.Function]
		return !ok
	})
}

func byID(functions []string) map[uint64]string {
	names := make(map[uint64]string, len(functions))
	for _, name := range functions {
		names[functionID(name)] = name
	}
	return names
}
