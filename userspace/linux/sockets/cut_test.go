package sockets

import (
	"errors"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestABorrowedSocketIsDisconnectedOnlyByItsCookie(t *testing.T) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	client := must(net.Dial("tcp", listener.Addr().String()))
	defer client.Close()
	server := must(listener.Accept())
	defer server.Close()

	own := slices.DeleteFunc(must(TCP(Established)), func(s Socket) bool {
		return s.Local.String() != client.LocalAddr().String() || s.Remote.String() != server.LocalAddr().String()
	})
	if len(own) != 1 {
		t.Fatalf("want one socket, got %v", own)
	}
	other := own[0]
	other.Cookie++
	for _, wanted := range []Socket{other, own[0]} {
		err := Borrow([]int{os.Getpid()}, []Socket{wanted}, func(s Socket, fd int) error {
			if s == other {
				return errors.New("a socket with another cookie was lent")
			}
			return Disconnect(fd)
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	for _, end := range []net.Conn{client, server} {
		_ = end.SetDeadline(time.Now().Add(time.Minute))
		if _, err := end.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNRESET) {
			t.Errorf("want a reset, got %v", err)
		}
	}
}
