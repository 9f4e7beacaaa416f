<?xml version="1.0" encoding="UTF-8"?>
<component type="desktop-application">
  <id>$APP_ID</id>
  <name>$TITLE</name>
  <summary>$SUMMARY</summary>
  <metadata_license>MIT</metadata_license>
  <project_license>MIT</project_license>
  <description>
    <p>
      Drop a model and its LoRAs on the window, set their strengths, and write one fused model.
      Every tensor of a LoRA is applied, or the job is refused with the reason.
    </p>
    <p>Tensorweld also converts models between layouts and types, and has a command line.</p>
  </description>
  <launchable type="desktop-id">$NAME.desktop</launchable>
  <url type="homepage">$HOMEPAGE</url>
  <provides>
    <binary>$NAME</binary>
    $media_types
  </provides>
  <content_rating type="oars-1.1"/>
  <releases>
    <release version="$version" date="$date"/>
  </releases>
</component>
