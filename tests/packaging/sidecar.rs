//! deploy/sidecar.yaml.

use std::fs;

use crate::in_checkout;
use crate::manifests::Manifests;
use crate::pod::Pod;
use crate::support::{Cluster, PASSWORD};

fn example() -> Manifests {
    Manifests::parse(fs::read_to_string(in_checkout("deploy/sidecar.yaml")).unwrap())
}

#[test]
fn it_fits_the_schemas_of_kubernetes() {
    example().validate("1.37");
}

#[test]
fn it_serves_the_application() {
    let (db, manifests) =
        (Cluster::shared().database(), example().with_secret("app-database", &[("password", PASSWORD)]));
    let mut pod = Pod::of(&manifests);
    assert!(pod.check().contains("Listens on 127.0.0.1:6432"));
    assert!(pod.has_time_to_drain());
    assert_eq!(pod.image(), concat!("pgpin:", env!("CARGO_PKG_VERSION")));

    let url = pod.variables.get_mut("DATABASE_URL").unwrap();
    *url = url.replace("@postgres:5432/app", &format!("@127.0.0.1:{}/{}", db.port, db.name));
    assert_eq!(pod.start().connect(&db.name).sql("SELECT current_user"), "app");
}
