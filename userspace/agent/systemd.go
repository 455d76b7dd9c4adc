package agent

import (
	"net"
	"os"
	"time"
)

// watchdogInterval suits any WatchdogSec from 3 s on. systemd tells the value only
// to the process that it starts, and not to a successor.
const watchdogInterval = time.Second

// attendSystemd says that the agent is ready, and then again and again that it is
// healthy, if systemd has started it.
func (a *agent) attendSystemd() {
	socket := os.Getenv("NOTIFY_SOCKET")
	if socket == "" {
		return
	}
	if err := notify(socket, "READY=1"); err != nil {
		a.Logger.Warn("cannot tell systemd that the agent is ready", "error", err)
	}
	for {
		select {
		case <-a.work.Done():
			return
		case <-time.After(watchdogInterval):
		}
		if a.healthy() == nil {
			_ = notify(socket, "WATCHDOG=1") // the next may get through
		}
	}
}

func notify(socket, state string) error {
	conn, err := net.Dial("unixgram", socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetWriteDeadline(time.Now().Add(time.Minute)) // it fails only when closed
	_, err = conn.Write([]byte(state))
	return err
}
