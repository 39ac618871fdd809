package command

import "crypto/sha256"

// WitnessTokenBytes is the length of a witness token, the capability to end a holder's sessions.
const WitnessTokenBytes = 32

// HashWitnessToken returns the value of Open.WitnessHash that appoints the owner of token.
func HashWitnessToken(token []byte) []byte {
	hash := sha256.Sum256(token)
	return hash[:]
}
