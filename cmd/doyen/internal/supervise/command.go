package supervise

import (
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"slices"
	"strings"
	"syscall"
)

// applyEnvChanges applies changes to env: NAME=value sets a variable and NAME removes it.
func applyEnvChanges(env, changes []string) []string {
	for _, change := range changes {
		name, _, hasValue := strings.Cut(change, "=")
		env = slices.DeleteFunc(env, func(old string) bool { return strings.HasPrefix(old, name+"=") })
		if hasValue {
			env = append(env, change)
		}
	}
	return env
}

// StartError reports a command that is missing or cannot be executed.
type StartError struct {
	Name string
	Err  error
}

func (e *StartError) Error() string {
	advice := "check that it is an executable file"
	switch {
	case errors.Is(e.Err, exec.ErrNotFound):
		advice = "check the name, or give its full path"
	case errors.Is(e.Err, fs.ErrNotExist):
		advice = "check the path, and a script's #! line"
	case errors.Is(e.Err, syscall.ENOEXEC):
		advice = "a script needs a first line such as #!/bin/sh"
	}
	return fmt.Sprintf("cannot run %q: %v; %s", e.Name, e.Err, advice)
}

func (e *StartError) Unwrap() error { return e.Err }

// ExitCode follows the shell's convention: 127 if the command is missing, else 126.
func (e *StartError) ExitCode() int {
	if errors.Is(e.Err, exec.ErrNotFound) || errors.Is(e.Err, fs.ErrNotExist) {
		return 127
	}
	return 126
}

// Check returns the *StartError that Prepare would return for args, and starts no process.
func Check(args []string) error {
	_, err := findExecutable(args)
	return err
}

func findExecutable(args []string) (string, error) {
	if len(args) == 0 {
		return "", &StartError{Err: exec.ErrNotFound}
	}
	path, err := exec.LookPath(args[0])
	if err == nil || errors.Is(err, exec.ErrDot) { // Like a shell, accept a relative directory in PATH.
		return path, nil
	}
	for errors.Unwrap(err) != nil { // the outer errors only repeat the name
		err = errors.Unwrap(err)
	}
	return "", &StartError{Name: args[0], Err: err}
}
