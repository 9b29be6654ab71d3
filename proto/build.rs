//! Generates the API's code. Messages also get serde, in the shape of the command line's JSON.

use std::path::PathBuf;

use prost::Message;
use protox::prost_reflect::Kind;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=dice");
    let mut compiler = protox::Compiler::new(["."])?;
    let files = ["access", "helper", "jobs", "runs", "worker"].map(|name| format!("dice/v1/{name}.proto"));
    compiler.include_imports(true).include_source_info(true).open_files(files)?;
    let descriptors = compiler.file_descriptor_set();
    std::fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;

    let mut config = tonic_prost_build::configure()
        .compile_well_known_types(true)
        .extern_path(".google.protobuf.Timestamp", "crate::Time")
        .extern_path(".google.protobuf.Empty", "()")
        .btree_map(".")
        .type_attribute(".", "#[derive(serde::Serialize, serde::Deserialize)]")
        .message_attribute(".", "#[serde(default)]")
        .enum_attribute(".", "#[serde(rename_all = \"snake_case\")]");
    let pool = compiler.descriptor_pool();
    for message in pool.all_messages().filter(|message| message.package_name() == "dice.v1") {
        for field in message.fields().filter(|field| field.containing_oneof().is_none_or(|of| of.fields().len() == 1)) {
            let attribute = match field.kind() {
                Kind::Enum(kind) => {
                    let name = kind.name();
                    format!(
                        r#"serialize_with = "crate::by_name::<{name}, _>", deserialize_with = "crate::from_name::<{name}, _>""#
                    )
                }
                // A time that has not come is shown as null.
                Kind::Message(kind) if kind.name() == "Timestamp" => continue,
                _ if field.supports_presence() => r#"skip_serializing_if = "Option::is_none""#.to_owned(),
                _ => continue,
            };
            config = config.field_attribute(format!(".{}", field.full_name()), format!("#[serde({attribute})]"));
        }
    }
    Ok(config.compile_fds(descriptors)?)
}
