package rdma

import (
	"regexp"
	"strconv"
	"strings"
	"time"
)

func parseBool(text string, blank bool) (bool, error) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "":
		return blank, nil
	case "1", "true", "t", "yes", "y", "on":
		return true, nil
	case "0", "false", "f", "no", "n", "off":
		return false, nil
	}
	return false, invalid("expected true or false")
}

func boolean(field func(*Settings) *bool) func(*Settings, string) error {
	return func(s *Settings, text string) (err error) {
		*field(s), err = parseBool(text, false)
		return err
	}
}

func count(field func(*Settings) *int) func(*Settings, string) error {
	return func(s *Settings, text string) error {
		n, err := strconv.ParseUint(text, 10, 31)
		if text != "" && (err != nil || n == 0) {
			return invalid("expected a whole number above zero")
		}
		*field(s) = int(n)
		return nil
	}
}

// number reads decimal, or hexadecimal after 0x. Nil is the default.
func number(field func(*Settings) **int) func(*Settings, string) error {
	return func(s *Settings, text string) error {
		if *field(s) = nil; text == "" {
			return nil
		}
		base := 10
		if digits, ok := strings.CutPrefix(strings.ToLower(text), "0x"); ok {
			text, base = digits, 16
		}
		n, err := strconv.ParseInt(text, base, 32)
		if err != nil {
			return invalid("expected a whole number")
		}
		*field(s) = new(int(n))
		return nil
	}
}

func text(field func(*Settings) *string) func(*Settings, string) error {
	return func(s *Settings, text string) error {
		*field(s) = text
		return nil
	}
}

func ignored(*Settings, string) error { return nil }

// duration reads seconds, or units as Monarch spells them: "100ms", "1min 30s".
// Zero is stored as a negative, since a zero field means the default.
func duration(field func(*Settings) *time.Duration) func(*Settings, string) error {
	return func(s *Settings, text string) error {
		if *field(s) = 0; text == "" {
			return nil
		}
		if seconds, err := strconv.ParseFloat(text, 64); err == nil {
			text = strconv.FormatFloat(seconds, 'f', -1, 64) + "s"
		}
		words := regexp.MustCompile(`[a-z]+`)
		d, err := time.ParseDuration(words.ReplaceAllStringFunc(strings.ToLower(strings.Join(strings.Fields(text), "")), shortUnit))
		if err != nil || d < 0 {
			return invalid("expected seconds, or a duration such as 30s or 100ms")
		}
		if *field(s) = d; d == 0 {
			*field(s) = -1
		}
		return nil
	}
}

func shortUnit(unit string) string {
	switch strings.TrimSuffix(unit, "s") {
	case "nsec", "nano":
		return "ns"
	case "usec", "micro":
		return "us"
	case "msec", "milli":
		return "ms"
	case "sec", "second":
		return "s"
	case "min", "minute":
		return "m"
	case "hr", "hour":
		return "h"
	}
	return unit
}
