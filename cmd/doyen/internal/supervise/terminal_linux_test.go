package supervise

import (
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// console is the master side of a pseudoterminal.
type console struct{ output }

// startConsole runs script as the leader of a new terminal session. In script, $0 is the wrapper's
// path and $1 is the child parameter.
func startConsole(t *testing.T, script, child string) console {
	fd := must(unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0))
	if err := unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0); err != nil {
		t.Fatal(err)
	}
	name := "/dev/pts/" + strconv.Itoa(int(must(unix.IoctlGetUint32(fd, unix.TIOCGPTN))))
	tty := must(os.OpenFile(name, os.O_RDWR|unix.O_NOCTTY, 0))
	defer tty.Close()
	cmd := exec.Command("sh", "-c", script, must(os.Executable()), child)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = tty, tty, tty
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	startCommand(t, cmd)
	return console{readOutput(t, os.NewFile(uintptr(fd), "console"))}
}

func (c console) sendKeys(keys string) { must(io.WriteString(c.file, keys)) }

// waitForLine reads until a line ends with text, skipping echoed keys and the shell's messages.
func (c console) waitForLine(text string) {
	c.t.Helper()
	for line := ""; !strings.HasSuffix(line, text); {
		line = c.readLine()
		c.t.Log(line)
	}
}

const readTwoLinesScript = `read a; echo "child got $a"; read b; echo "child got $b"; exit 7`

func TestTerminalForegroundIsRestoredAfterChildExit(t *testing.T) {
	c := startConsole(t, `"$0" unleased "$1"; echo "code $?"; read c; echo "script got $c"`, readTwoLinesScript)
	c.sendKeys("one\n")
	c.waitForLine("child got one")
	c.sendKeys("\x1a") // without a job-control shell, Ctrl-Z must not leave the child stopped
	c.sendKeys("two\n")
	c.waitForLine("child got two")
	c.waitForLine("code 7")
	c.sendKeys("three\n")
	c.waitForLine("script got three")
}

func TestTerminalReadInCommandSubstitutionSucceeds(t *testing.T) {
	c := startConsole(t, `echo "$(trap '' TSTP TTIN TTOU; "$0" unleased "$1")"`, readTwoLinesScript)
	c.sendKeys("one\ntwo\n")
	c.waitForLine("child got two")
}

func TestTerminalCtrlZStopsJobUntilFg(t *testing.T) {
	c := startConsole(t, `set -m; "$0" unleased "$1"; echo "stopped $?"; fg; echo "code $?"`, readTwoLinesScript)
	c.sendKeys("one\n")
	c.waitForLine("child got one")
	c.sendKeys("\x1a")
	c.waitForLine("stopped " + strconv.Itoa(signalExitCode(syscall.SIGTSTP)))
	c.sendKeys("two\n")
	c.waitForLine("child got two")
	c.waitForLine("code 7")
}

func TestTerminalBackgroundJobStopsUntilFg(t *testing.T) {
	c := startConsole(t, `set -m; "$0" unleased "$1" &
		until grep -q '^State:.T' /proc/$!/status; do sleep 0.05; done
		read c; echo "shell got $c"; fg; echo "code $?"`, readTwoLinesScript)
	c.sendKeys("zero\none\ntwo\n")
	c.waitForLine("shell got zero")
	c.waitForLine("child got two")
	c.waitForLine("code 7")
}

func TestTerminalCtrlCSignalsChildAndParentScript(t *testing.T) {
	c := startConsole(t, `trap 'echo script interrupted' INT; "$0" unleased "$1"; echo "code $?"`, `echo ready; `+idleScript)
	c.waitForLine("ready")
	c.sendKeys("\x03")
	c.waitForLine("script interrupted")
	c.waitForLine("code 130")
}

func TestObserverReportsTerminalSignalToChildGroup(t *testing.T) {
	for keys, expected := range map[string]syscall.Signal{"\x03": syscall.SIGINT, "\x1c": syscall.SIGQUIT, "\x1a\n": 0} {
		c := startConsole(t, `OBSERVE_SIGNALS=1 "$0" unleased "$1"; echo "code $?"`, `trap 'exit 0' INT QUIT; read a; echo ready; read b`)
		c.sendKeys("y\n")
		c.waitForLine("ready")
		c.sendKeys(keys)
		c.waitForLine("stop signal " + strconv.Itoa(int(expected)))
		c.waitForLine("code 0")
	}
}
