//! Every `toml` block, through `doctor --offline`, and the broker's plugin against the testbed's.

use std::path::Path;

use super::pages::{self, lines_of, root};
use super::{assert_faultless, check};
use crate::support::agent::brokerscope;
use crate::support::rabbitmq::Rabbit;
use crate::support::scratch_folder;

/// The keys that name a file, each with one that the test makes.
const FILES: [(&str, &str); 4] = [
    ("ca_file", "ca.pem"),
    ("cert_file", "server.pem"),
    ("key_file", "server.key"),
    ("password_file", "password"),
];

fn make_files(folder: &Path) {
    // Any certificate will do, and making one takes seconds.
    for name in ["ca.pem", "server.pem", "server.key"] {
        std::fs::copy(Rabbit::shared().nodes.folder.join(name), folder.join(name)).unwrap();
    }
    std::fs::write(folder.join("password"), "secret").unwrap();
}

/// A fragment gets a broker of the kind that its page is about.
fn completed(page: &str, block: &str) -> String {
    let scheme = match page {
        _ if page.contains("kafka") => "kafka",
        _ if page.contains("rabbitmq") || page.contains("streams") => "amqp",
        _ => "tcp",
    };
    let mut config = match block.contains("[[broker]]") {
        true => block.to_owned(),
        false => format!("[[broker]]\nurls = '{scheme}://unused'\n{block}"),
    };
    for (key, file) in FILES {
        for rest in block.split(&format!("{key} = \"")).skip(1) {
            let named = rest.split('"').next().unwrap();
            config = config.replace(&format!("{key} = \"{named}\""), &format!("{key} = '{file}'"));
        }
    }
    config
}

#[test]
fn every_configuration_is_accepted() {
    let (folder, mut outcomes) = (scratch_folder(), Vec::new());
    make_files(folder.path());
    for page in pages::all() {
        for block in page.blocks("toml") {
            std::fs::write(folder.path().join("page.toml"), completed(&page.name, block)).unwrap();
            // A variable that has a default keeps it.
            let variables = block.split("${").skip(1).filter_map(|rest| rest.split_once('}'));
            let variables = variables.filter(|(name, _)| !name.contains(':'));
            let output = brokerscope()
                .args(["doctor", "--offline", "--config", "page.toml"])
                .envs(variables.map(|(name, _)| (name, "from-the-environment")))
                .current_dir(&folder)
                .output()
                .unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            let fault = || format!("{}: {said}{block}", page.name);
            outcomes.push(check(output.status.success(), fault));
        }
    }
    assert_faultless(outcomes);
}

#[test]
fn the_plugin_is_set_up_as_on_the_broker_that_is_tested() {
    let testbed = std::fs::read_to_string(root().join("testbed/lib/instance.sh")).unwrap();
    let (testbed, mut outcomes) = (lines_of(&testbed).concat(), Vec::new());
    for page in pages::all() {
        for block in page.blocks("xml").filter(|block| block.contains("<broker-plugin")) {
            let fault = || format!("{}: the testbed has another plugin than\n{block}", page.name);
            outcomes.push(check(testbed.contains(&lines_of(block).concat()), fault));
        }
    }
    assert_faultless(outcomes);
}
