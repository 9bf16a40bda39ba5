//! Kubernetes objects, as a file or a chart gives them.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use yaml_rust2::{Yaml, YamlLoader};

use crate::in_checkout;
use crate::support::{Scratch, output_of};

pub struct Manifests {
    pub text: String,
    objects: Vec<Yaml>,
}

impl Manifests {
    pub fn parse(text: String) -> Self {
        let objects = YamlLoader::load_from_str(&text).unwrap_or_else(|error| panic!("{error} in:\n{text}"));
        Self { text, objects }
    }

    /// Adds a Secret, as a user would have made it beforehand.
    pub fn with_secret(mut self, name: &str, entries: &[(&str, &str)]) -> Self {
        let data: Vec<_> =
            entries.iter().map(|(key, value)| format!("{key}: '{}'", BASE64_STANDARD.encode(value))).collect();
        let secret = format!("{{ kind: Secret, metadata: {{ name: {name} }}, data: {{ {} }} }}", data.join(", "));
        self.objects.extend(Self::parse(secret).objects);
        self
    }

    pub fn of_kind(&self, kind: &str) -> Vec<&Yaml> {
        self.objects.iter().filter(|object| object["kind"].as_str() == Some(kind)).collect()
    }

    #[track_caller]
    pub fn only(&self, kind: &str) -> &Yaml {
        let [object] = self.of_kind(kind)[..] else { panic!("not exactly one {kind} in:\n{}", self.text) };
        object
    }

    #[track_caller]
    pub fn named(&self, kind: &str, name: &str) -> &Yaml {
        let found = self.of_kind(kind).into_iter().find(|object| text(&object["metadata"]["name"]) == name);
        found.unwrap_or_else(|| panic!("no {kind} named {name} in:\n{}", self.text))
    }

    #[track_caller]
    pub fn secret(&self, name: &str, key: &str) -> String {
        let encoded = text(&self.named("Secret", name)["data"][key]);
        String::from_utf8(BASE64_STANDARD.decode(encoded).unwrap()).unwrap()
    }

    /// Checks every field against the schema of this version of Kubernetes, which has none for custom resources.
    #[track_caller]
    pub fn validate(&self, version: &str) {
        let (dir, installed) = (Scratch::new(), in_checkout("target/tools/kubernetes-validate"));
        let mut validate = Command::new(installed.join("bin/kubernetes-validate"));
        validate.env("PYTHONPATH", installed).args(["--strict", "--kubernetes-version", version]);
        let report = output_of(validate.arg(dir.write("objects.yaml", &self.text)));
        let built_in = self.objects.len() - self.of_kind("ServiceMonitor").len();
        assert_eq!(report.matches(" passed for resource ").count(), built_in, "{report}");
    }
}

#[track_caller]
pub fn text(node: &Yaml) -> &str {
    node.as_str().unwrap_or_else(|| panic!("{node:?} is not a string"))
}

/// The items of a list, which may be left out.
pub fn items(node: &Yaml) -> &[Yaml] {
    node.as_vec().map_or(&[], Vec::as_slice)
}

/// Whether an object has every label of a selector.
pub fn selects(selector: &Yaml, object: &Yaml) -> bool {
    let labels = &object["metadata"]["labels"];
    selector.as_hash().unwrap().iter().all(|(name, value)| labels[text(name)] == *value)
}
