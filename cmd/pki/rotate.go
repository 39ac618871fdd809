package pki

import (
	"errors"
	"fmt"
)

// Each rotation step rewrites the directories in root, which must be distributed to every machine
// before the next step. A step out of order is rejected, and an interrupted step is completed by
// running it again.

// AddCA creates a second CA, which signs all later certificates. Both CAs are trusted.
func AddCA(root string) error {
	return updateStore(root, func(s *store) error {
		if len(s.CAs) > 1 {
			return s.rejectRepeatedAddition("there are two CAs already; continue with `doyen certs renew`, then `doyen certs ca drop`")
		}
		if err := s.addCA(); err != nil {
			return err
		}
		return s.commitAddition()
	})
}

// DropCA removes the older CA. It fails if that CA signed a certificate in root.
func DropCA(root string) error {
	return updateStore(root, func(s *store) error {
		if len(s.CAs) == 1 {
			return errors.New("the only CA cannot be dropped; start with `doyen certs ca add`")
		}
		for _, id := range s.identities {
			if s.CAs[0].hasSigned(id.cert) {
				return fmt.Errorf("%s still has a certificate from the old CA; run `doyen certs renew` and distribute the result first", id.dir)
			}
		}
		s.CAs = s.CAs[1:]
		return s.commitStep()
	})
}

// AddGossipKey creates a second gossip key, which edges use only for decryption.
func AddGossipKey(root string) error {
	return updateStore(root, func(s *store) error {
		if len(s.GossipKeys) > 1 {
			return s.rejectRepeatedAddition("there are two gossip keys already; continue with `doyen certs gossip use`, then `doyen certs gossip drop`")
		}
		s.addGossipKey()
		return s.commitAddition()
	})
}

// UseGossipKey makes edges encrypt with the newer gossip key.
func UseGossipKey(root string) error {
	return updateStore(root, func(s *store) error {
		if len(s.GossipKeys) == 1 {
			return errors.New("there is no new gossip key to use; start with `doyen certs gossip add`")
		}
		s.PrimaryKeyIndex = 1
		return s.commitStep()
	})
}

// DropGossipKey removes the older gossip key. It fails if edges still encrypt with it.
func DropGossipKey(root string) error {
	return updateStore(root, func(s *store) error {
		if len(s.GossipKeys) == 1 {
			return errors.New("the only gossip key cannot be dropped; start with `doyen certs gossip add`")
		}
		if s.PrimaryKeyIndex == 0 {
			return errors.New("the old gossip key is still in use; run `doyen certs gossip use` and distribute the result first")
		}
		s.GossipKeys, s.PrimaryKeyIndex = s.GossipKeys[1:], 0
		return s.commitStep()
	})
}

// commitAddition saves IssuerFile first, so that no identity's files depend on an unsaved key.
func (s *store) commitAddition() error {
	if err := s.saveIssuer(); err != nil {
		return err
	}
	return s.writeSharedFiles()
}

// rejectRepeatedAddition returns message as an error, after completing the previous addition in case it was
// interrupted.
func (s *store) rejectRepeatedAddition(message string) error {
	if err := s.writeSharedFiles(); err != nil {
		return err
	}
	return errors.New(message)
}

// commitStep saves IssuerFile last, so that an interrupted step can be repeated.
func (s *store) commitStep() error {
	if err := s.writeSharedFiles(); err != nil {
		return err
	}
	return s.saveIssuer()
}
