package session

import pb "github.com/doyen/doyen/proto/doyen/v1"

// submitSave assigns the Save command cmd its sequence number, and sends it unless a Save of o is
// pending. In that case cmd replaces any Save that is already waiting, and call gets the result of
// the last replacement.
func (m *Machine) submitSave(call *Call, o *Ownership, cmd *pb.Command) {
	save := cmd.GetSave()
	o.sentSequence++
	o.sentCheckpoint, save.Sequence = save.Checkpoint, o.sentSequence
	if o.nextSave == nil {
		o.nextSave = &Call{scope: sessionScope, Ownership: o}
	}
	call.isAwaitingSave = true
	o.nextSave.command, o.nextSave.saveCalls = cmd, append(o.nextSave.saveCalls, call)
	if !o.isSavePending {
		m.sendNextSave(o)
	}
}

func (m *Machine) sendNextSave(o *Ownership) {
	if c := o.nextSave; c != nil {
		o.nextSave, o.isSavePending = nil, true
		m.issueCall(c, c.command)
	}
}

func (m *Machine) completeSave(c *Call, save *pb.Save, err error) {
	o := c.Ownership
	if err == nil && save.Sequence > o.savedSequence {
		o.SavedCheckpoint, o.savedSequence = save.Checkpoint, save.Sequence
	}
	for _, call := range c.saveCalls {
		if call.isAwaitingSave {
			call.isAwaitingSave = false
			m.finishCall(call, err)
		}
	}
	o.isSavePending = false
	m.sendNextSave(o)
}
