//! Logins to servers that misbehave.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use pgpin::wire::PgError;

use crate::dialer::{Dialer, assert_error, password, url};
use crate::support::link::Admission;
use crate::support::message::frame;
use crate::support::{Cluster, Link, PASSWORD, eventually};

/// The error from one login to a server that follows `script` after the client's first packet.
fn login_against(query: &str, script: impl FnOnce(&mut TcpStream) + Send + 'static) -> PgError {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let dialer = Dialer::new(&format!("{}?{query}", url(listener.local_addr().unwrap().port(), "db")));
    let server = thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        read_body(&mut socket);
        script(&mut socket);
        let mut rest = Vec::new();
        let _ = socket.read_to_end(&mut rest);
        assert!(!String::from_utf8_lossy(&rest).contains(PASSWORD), "the password was given away");
    });
    let error = dialer.verify(password(PASSWORD)).unwrap_err();
    server.join().unwrap();
    error
}

fn read_body(socket: &mut TcpStream) -> Vec<u8> {
    let mut len = [0; 4];
    socket.read_exact(&mut len).unwrap();
    let mut body = vec![0; u32::from_be_bytes(len) as usize - 4];
    socket.read_exact(&mut body).unwrap();
    body
}

fn request(code: u32, data: &str) -> Vec<u8> {
    frame(b'R', &[&code.to_be_bytes(), data.as_bytes()].concat())
}

/// Sends an Authentication message, and returns the answer.
fn ask(socket: &mut TcpStream, code: u32, data: &str) -> String {
    socket.write_all(&request(code, data)).unwrap();
    socket.read_exact(&mut [0]).unwrap();
    String::from_utf8_lossy(&read_body(socket)).into_owned()
}

/// Begins SCRAM, and returns the client's nonce.
fn begin_scram(socket: &mut TcpStream) -> String {
    ask(socket, 10, "SCRAM-SHA-256\0\0").rsplit_once("r=").unwrap().1.to_owned()
}

fn welcome() -> Vec<u8> {
    [request(0, ""), frame(b'Z', b"I")].concat()
}

#[test]
fn plaintext_behind_the_consent_to_tls_is_not_an_answer() {
    let error = login_against("sslmode=require", |socket| socket.write_all(&[b"S", &welcome()[..]].concat()).unwrap());
    assert_error(&error, "08001", "could not set up TLS");
}

#[test]
fn an_error_before_tls_is_not_quoted() {
    let error = login_against("sslmode=require", |socket| socket.write_all(&frame(b'E', b"Mcall us\0\0")).unwrap());
    assert!(!error.message().contains("call us"), "{error:?}");
}

#[test]
fn required_channel_binding_gives_no_password_away() {
    let error = login_against("channel_binding=require", |socket| {
        socket.write_all(b"N").unwrap();
        read_body(socket);
        socket.write_all(&request(3, "")).unwrap();
    });
    assert_error(&error, "28000", "channel_binding=require");
}

#[test]
fn scram_needs_the_servers_proof() {
    let signature = request(12, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
    for (ending, words) in [(Vec::new(), "to its end"), (signature, "did not prove")] {
        let error = login_against("sslmode=disable", move |socket| {
            let nonce = begin_scram(socket);
            ask(socket, 11, &format!("r={nonce}more,s=c2FsdA==,i=1"));
            socket.write_all(&[ending, welcome()].concat()).unwrap();
        });
        assert!(error.message().contains(words), "{error:?}");
    }
}

#[test]
fn bad_challenges_are_refused() {
    for (challenge, words) in [
        ("r={}more,s=c2FsdA==,i=2000000000", "iterations"),
        ("r={}more,s=c2FsdA==,i=0", "malformed"),
        ("m=x,r={}more,s=c2FsdA==,i=1", "malformed"),
        ("r={},s=c2FsdA==,i=1", "nonce"),
        ("r=another,s=c2FsdA==,i=1", "nonce"),
    ] {
        let error = login_against("sslmode=disable", move |socket| {
            let nonce = begin_scram(socket);
            socket.write_all(&request(11, &challenge.replace("{}", &nonce))).unwrap();
        });
        assert_error(&error, "28000", words);
    }
}

#[test]
fn reads_are_bounded() {
    for (bytes, words) in [
        (b"HTTP/1.1 400 Bad Request\r\n".to_vec(), "over the limit"),
        (frame(b'N', b"\0").repeat(2000), "too many messages"),
        (frame(b'Z', b"I"), "unexpected message"),
    ] {
        assert_error(
            &login_against("sslmode=disable", move |socket| socket.write_all(&bytes).unwrap()),
            "08001",
            words,
        );
    }
}

#[test]
fn a_silent_server_meets_the_connect_timeout() {
    let link = Link::to(Cluster::shared().port);
    link.set_admission(Admission::Ignore);
    let error = Dialer::with(&url(link.port, "postgres"), "[timeouts]\nconnect = \"200ms\"").refusal();
    assert_error(&error, "08001", "connect = 200ms ([timeouts] at pgpin.toml:4)");
}

#[test]
fn a_server_that_is_down_is_not_hammered() {
    let link = Link::to(Cluster::shared().port);
    link.set_admission(Admission::Close);
    let dialer = Dialer::new(&url(link.port, "postgres"));
    let mut refusals = 0;
    while link.accepted() < 5 {
        assert_error(&dialer.refusal(), "08001", "could not connect");
        refusals += 1;
    }
    assert!(refusals > 10, "only {refusals} refusals took 5 connections");
    link.set_admission(Admission::Relay);
    eventually("a backend", || dialer.dial().is_ok());
}

#[test]
fn an_offer_of_channel_binding_without_tls_is_refused() {
    let offer = request(10, "SCRAM-SHA-256-PLUS\0SCRAM-SHA-256\0\0");
    let error = login_against("sslmode=disable", move |socket| socket.write_all(&offer).unwrap());
    assert_error(&error, "28000", "not encrypted");
}
