package link

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"sync"

	"monarch_rdma/internal/wire"
)

// An owner's instance is the hash of a public key that it makes for itself. So
// every handle pins that key, and TLS needs no authority and no files.

func instanceOf(key ed25519.PublicKey) wire.Instance {
	sum := sha256.Sum256(key)
	return wire.Instance(sum[:16])
}

func serverName(instance wire.Instance) string {
	alias := instance.Alias()
	return hex.EncodeToString(alias[:])
}

// newIdentity returns a new instance, and what proves it in a TLS handshake.
func newIdentity() (wire.Instance, *tls.Config) {
	public, private, _ := ed25519.GenerateKey(nil) // never fails
	instance := instanceOf(public)
	certificate := sync.OnceValues(func() (*tls.Certificate, error) {
		blank := new(x509.Certificate)
		der, err := x509.CreateCertificate(rand.Reader, blank, blank, public, private)
		return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private}, err
	})
	return instance, &tls.Config{
		MinVersion: tls.VersionTLS13, SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			if hello.ServerName != serverName(instance) {
				return nil, errOtherProcess
			}
			return certificate()
		},
	}
}

// pinned accepts that instance and nobody else.
func pinned(instance wire.Instance) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, DynamicRecordSizingDisabled: true, ServerName: serverName(instance),
		// This skips only the chain. The handshake still proves possession of the key.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if key, ok := state.PeerCertificates[0].PublicKey.(ed25519.PublicKey); !ok || instanceOf(key) != instance {
				return errOtherProcess
			}
			return nil
		},
	}
}
