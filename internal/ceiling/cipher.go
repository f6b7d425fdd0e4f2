package ceiling

import (
	"crypto/aes"
	"crypto/cipher"
	"time"
)

// Cipher times encrypting and decrypting size bytes as TLS does, in records that stay in the cache.
func Cipher(size, lanes int) (time.Duration, error) {
	const recordSize = 16 << 10
	block, err := aes.NewCipher(make([]byte, 16))
	if err != nil {
		return 0, err
	}
	gcm, err := cipher.NewGCM(block)
	if err != nil {
		return 0, err
	}
	return inLanes(lanes, size, func(_, from, to int) (err error) {
		record, nonce := make([]byte, recordSize, recordSize+gcm.Overhead()), make([]byte, gcm.NonceSize())
		for ; from < to && err == nil; from += recordSize {
			record, err = gcm.Open(record[:0], nonce, gcm.Seal(record[:0], nonce, record, nil), nil)
		}
		return err
	})
}
