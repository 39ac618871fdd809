//go:build linux

// Command spawn runs its arguments as a child process and waits for it. It links only the standard
// library, so the benchmark uses it to measure the cost of starting a Go process.
package main

import (
	"log"
	"os"
	"os/exec"
)

func main() {
	if len(os.Args) < 2 {
		log.Fatal("usage: spawn PROGRAM [ARGUMENT...]")
	}
	child := exec.Command(os.Args[1], os.Args[2:]...)
	child.Stdin, child.Stdout, child.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := child.Run(); err != nil {
		log.Fatal(err)
	}
}
