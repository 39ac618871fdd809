//go:build system

package witness

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/doyen/doyen/gateway/client"
)

// holderArgument makes the test binary run as a holder. The next argument is its holderConfig.
const holderArgument = "holder"

// holderAction is what a holder does once it has its lock.
type holderAction int

const (
	keepLock     holderAction = iota
	closeSockets              // execute sleep, which closes every socket and keeps the process
	shareSockets              // start a child that inherits every socket
	killSelf
)

type holderConfig struct {
	Client client.Config // Name is also the lock's name
	Action holderAction
}

func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == holderArgument {
		log.Fatal(runHolder(os.Args[2]))
	}
	m.Run()
}

// runHolder acquires its lock again whenever it loses it.
func runHolder(text string) error {
	var config holderConfig
	if err := json.Unmarshal([]byte(text), &config); err != nil {
		return err
	}
	sdk, err := client.Dial(context.Background(), config.Client)
	if err != nil {
		return err
	}
	for grantCount := 1; ; grantCount++ {
		lease, err := sdk.Lock(context.Background(), config.Client.Name)
		if err != nil {
			return err
		}
		if config.Action == shareSockets {
			for fd := range uintptr(64) {
				_, _ = unix.FcntlInt(fd, unix.F_SETFD, 0) // fails for a descriptor that is not open
			}
			child := exec.Command("sleep", "600")
			if err := child.Start(); err != nil {
				return err
			}
			fmt.Println(child.Process.Pid)
		}
		fmt.Printf("grant %d of %s to PID %d.\n", grantCount, config.Client.Name, os.Getpid())
		switch config.Action {
		case closeSockets:
			return syscall.Exec("/bin/sleep", []string{"sleep", "600"}, nil)
		case killSelf:
			return syscall.Kill(os.Getpid(), syscall.SIGKILL)
		}
		<-lease.Context().Done()
	}
}
