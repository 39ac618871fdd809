package main

import (
	"context"

	"github.com/doyen/doyen/cmd/doyen/internal/control"
	"github.com/doyen/doyen/proto/limits"
)

type loadCommands struct {
	Report loadReportCommand `cmd:"" help:"Report this partition's present load."`
}

func (loadCommands) Help() string {
	return "A program may instead PUT the number to /load, in HTTP, on the Unix socket that " + control.SocketVariable + " names.\n\n" +
		formatExamples("doyen load report 120")
}

type loadReportCommand struct {
	Value string `arg:"" help:"A number from 0, in any unit that the whole group uses, such as requests a second."`
	jsonFlag
}

func (loadReportCommand) Help() string {
	return "The value stands until the next report. The group balances by load as soon as loads are reported. Exits 76 if the partition has been lost.\n\n" +
		formatExamples("doyen load report 120", "doyen load report 0.35 --json")
}

func (loadReportCommand) validateNumber(load float64) error { return limits.ValidateLoad(load) }

func (c *loadReportCommand) Run(ctx context.Context, g *globals) error {
	load, err := control.ParseLoad(c.Value)
	if err != nil {
		return err
	}
	socket, err := getControlSocket()
	if err != nil {
		return err
	}
	if err := control.ReportLoad(context.WithoutCancel(ctx), socket, load); err != nil || !c.JSON {
		return err
	}
	return writeJSON(g.stdout, map[string]float64{"load": load})
}

type heartbeatCommand struct{ jsonFlag }

func (heartbeatCommand) Help() string {
	return "Restarts the partition's --progress-deadline. Exits 76 if the partition has been lost. " +
		"A program may instead POST to /heartbeat, in HTTP, on the Unix socket that " + control.SocketVariable + " names.\n\n" +
		formatExamples("doyen heartbeat")
}

func (c *heartbeatCommand) Run(ctx context.Context, g *globals) error {
	socket, err := getControlSocket()
	if err != nil {
		return err
	}
	if err := control.SendHeartbeat(context.WithoutCancel(ctx), socket); err != nil || !c.JSON {
		return err
	}
	return writeJSON(g.stdout, map[string]bool{"held": true})
}
