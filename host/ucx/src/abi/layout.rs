//! Holds every size, offset and constant against UCX's own headers.

use std::io::Write;
use std::process::{Command, Stdio};

use super::{constants, measures};
use crate::status::Status;

/// What a C compiler has against the claim that each expression has its value.
fn objections(claims: impl Iterator<Item = (String, i64)>) -> Option<String> {
    let prefix = std::env::var("BELLWIRE_TEST_UCX").expect("BELLWIRE_TEST_UCX names UCX's prefix");
    let mut compiler = Command::new("cc")
        .args(["-std=gnu11", "-fsyntax-only", "-xc", "-", "-isystem", &format!("{prefix}/include")])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut source = compiler.stdin.take().unwrap();
    writeln!(source, "#include <stddef.h>\n#include <ucp/api/ucp.h>").unwrap();
    for (claim, value) in claims {
        writeln!(source, r#"_Static_assert(({claim}) == {value}, "{claim} is {value} here");"#)
            .unwrap();
    }
    drop(source);
    let output = compiler.wait_with_output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into())
}

#[test]
#[ignore = "needs a C compiler, and UCX 1.22 in $BELLWIRE_TEST_UCX"]
fn the_headers_agree() {
    let statuses = Status::NAMED.iter().map(|&(name, code)| (name, code.into()));
    let values = constants().into_iter().chain(statuses).map(|(name, it)| (name.into(), it));
    let status = ("sizeof(ucs_status_t)".into(), size_of::<Status>());
    let measures = measures().into_iter().chain([status]).map(|(claim, it)| (claim, it as i64));
    objections(values.chain(measures)).inspect(|objections| panic!("{objections}"));
    assert!(
        objections([("UCS_OK".into(), 1)].into_iter()).is_some(),
        "the compiler has let a false claim pass"
    );
}
