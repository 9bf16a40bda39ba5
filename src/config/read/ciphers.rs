//! PgBouncer's TLS protocol lists and OpenSSL's cipher strings, applied to the suites that rustls has.

use crate::config::{TlsPolicy, TlsVersion};

/// What OpenSSL's ciphers(1) calls every one of [`TLS12`].
const ALL_TLS12: &str = "ALL HIGH TLSv1.2 ECDH ECDHE EECDH kECDHE kEECDH";

/// Each suite's IANA number, and the words that select it.
const TLS12: [(u16, &str); 6] = [
    (0xc02b, "ECDHE-ECDSA-AES128-GCM-SHA256 ECDSA aECDSA AES AESGCM AES128 FIPS"),
    (0xc02c, "ECDHE-ECDSA-AES256-GCM-SHA384 ECDSA aECDSA AES AESGCM AES256 FIPS"),
    (0xcca9, "ECDHE-ECDSA-CHACHA20-POLY1305 ECDSA aECDSA CHACHA20"),
    (0xc02f, "ECDHE-RSA-AES128-GCM-SHA256 aRSA AES AESGCM AES128 FIPS"),
    (0xc030, "ECDHE-RSA-AES256-GCM-SHA384 aRSA AES AESGCM AES256 FIPS"),
    (0xcca8, "ECDHE-RSA-CHACHA20-POLY1305 aRSA CHACHA20"),
];

const TLS13: [(u16, &str); 3] =
    [(0x1301, "TLS_AES_128_GCM_SHA256"), (0x1302, "TLS_AES_256_GCM_SHA384"), (0x1303, "TLS_CHACHA20_POLY1305_SHA256")];

/// Reads a list such as `tlsv1.2, tlsv1.3` or `all:!tlsv1.2`. Versions below 1.2 are never offered.
pub fn protocols(policy: &mut TlsPolicy, text: &str) -> Result<(), String> {
    let mut allowed = [text.starts_with('!'); 2];
    for item in items(&text.to_lowercase()) {
        let named = match item.trim_start_matches('!') {
            "all" | "legacy" | "secure" | "default" | "tlsv1" => [true, true],
            "tlsv1.0" | "tlsv1.1" => [false, false],
            "tlsv1.2" => [true, false],
            "tlsv1.3" => [false, true],
            other => return Err(format!("unknown protocol {other:?}; the choices are tlsv1.2, tlsv1.3, secure, all")),
        };
        for (allowed, _) in allowed.iter_mut().zip(named).filter(|(_, named)| *named) {
            *allowed = !item.starts_with('!');
        }
    }
    (policy.min_version, policy.max_version) = match allowed {
        [true, true] => (TlsVersion::Tls12, TlsVersion::Tls13),
        [true, false] => (TlsVersion::Tls12, TlsVersion::Tls12),
        [false, true] => (TlsVersion::Tls13, TlsVersion::Tls13),
        [false, false] => return Err("pgpin speaks only TLS 1.2 and 1.3, and this allows neither".into()),
    };
    Ok(())
}

/// Reads a cipher string. As in OpenSSL, a word that names no suite selects nothing.
pub fn tls12(policy: &mut TlsPolicy, text: &str) -> Result<(), String> {
    if ["", "default", "secure", "fast", "normal", "compat", "all", "insecure"].contains(&text) {
        policy.tls12_suites.clear();
        return Ok(());
    }
    if let Some(item) = items(text).find(|item| matches!(*item, "@SECLEVEL=3" | "@SECLEVEL=4" | "@SECLEVEL=5")) {
        return Err(format!("{item} is not supported"));
    }
    // It is a keyword only at the very start.
    let (is_default, text) = text.strip_prefix("DEFAULT").map_or((false, text), |rest| (true, rest));
    let is_allowed = |words: &str| {
        let is_named = |word: &str| words.split(' ').chain(ALL_TLS12.split(' ')).any(|own| own == word);
        let mut allowed = is_default;
        for item in items(text).filter(|item| item.trim_start_matches(['!', '-', '+']).split('+').all(is_named)) {
            match item.chars().next() {
                Some('!') => return false,
                Some('-') => allowed = false,
                Some('+') => {}
                _ => allowed = true,
            }
        }
        allowed
    };
    policy.tls12_suites = select(&TLS12, is_allowed)?;
    Ok(())
}

pub fn tls13(policy: &mut TlsPolicy, text: &str) -> Result<(), String> {
    policy.tls13_suites =
        if text.is_empty() { Vec::new() } else { select(&TLS13, |name| items(text).any(|item| item == name))? };
    Ok(())
}

/// Reads OpenSSL's names for the groups of the key exchange. `auto` and `none` leave the choice to the library.
pub fn curves(policy: &mut TlsPolicy, text: &str) -> Result<(), String> {
    let mut groups = Vec::new();
    for item in items(&text.to_lowercase()) {
        match item {
            "auto" | "none" => {}
            "prime256v1" | "secp256r1" | "p-256" => groups.push(0x17),
            "secp384r1" | "p-384" => groups.push(0x18),
            "x25519" => groups.push(0x1d),
            _ => return Err(format!("{item:?} is not supported; the choices are auto, X25519, prime256v1, secp384r1")),
        }
    }
    policy.groups = groups;
    Ok(())
}

fn select(suites: &[(u16, &str)], is_allowed: impl Fn(&str) -> bool) -> Result<Vec<u16>, String> {
    let allowed: Vec<_> = suites.iter().filter(|(_, words)| is_allowed(words)).map(|(number, _)| *number).collect();
    if allowed.is_empty() {
        let names: Vec<_> = suites.iter().filter_map(|(_, words)| words.split(' ').next()).collect();
        return Err(format!("this allows none of the suites that pgpin has: {}", names.join(", ")));
    }
    Ok(allowed)
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split([':', ',', ';', ' ']).filter(|item| !item.is_empty())
}
