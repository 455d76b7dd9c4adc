package sockets

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// Borrow calls use with a descriptor of each wanted socket that one of the
// processes has open, after checking its cookie. It returns the first error, and
// passes over what has been closed meanwhile. It needs the right to trace the processes.
func Borrow(pids []int, wanted []Socket, use func(s Socket, fd int) error) (err error) {
	byLink := map[string]Socket{}
	for _, socket := range wanted {
		byLink[fmt.Sprintf("socket:[%d]", socket.Inode)] = socket
	}
	for _, pid := range pids {
		if len(byLink) == 0 {
			break
		}
		dir := fmt.Sprintf("/proc/%d/fd/", pid)
		entries, failed := os.ReadDir(dir)
		err = cmp.Or(err, unlessGone(failed))
		for _, entry := range entries {
			link, _ := os.Readlink(dir + entry.Name())
			if socket, found := byLink[link]; found {
				number, _ := strconv.Atoi(entry.Name())
				err = cmp.Or(err, unlessGone(borrow(pid, number, socket, use)))
				delete(byLink, link)
			}
		}
	}
	return err
}

func borrow(pid, number int, socket Socket, use func(Socket, int) error) error {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return fmt.Errorf("open process %d: %w", pid, err)
	}
	defer unix.Close(process)
	fd, err := unix.PidfdGetfd(process, number, 0)
	if err != nil {
		return fmt.Errorf("borrow a socket of process %d: %w", pid, err)
	}
	defer unix.Close(fd)
	if cookie, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_COOKIE); err == nil && cookie == socket.Cookie {
		return use(socket, fd)
	}
	return nil // the number is another file's by now
}

func unlessGone(err error) error {
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EBADF) {
		return nil
	}
	return err
}
