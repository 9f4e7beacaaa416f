; packaging/installers.py gives the definitions, and writes the file that [Registry] includes.

[Setup]
AppId=Tensorweld
AppName=Tensorweld
AppVersion={#Version}
AppPublisher=The Tensorweld authors
DefaultDirName={autopf}\Tensorweld
DisableProgramGroupPage=yes
PrivilegesRequired=lowest
PrivilegesRequiredOverridesAllowed=dialog
ArchitecturesAllowed=x64compatible
ArchitecturesInstallIn64BitMode=x64compatible
MinVersion=10.0.17763
ChangesAssociations=yes
SetupIconFile={#Icon}
UninstallDisplayIcon={app}\tensorweld-window.exe
WizardStyle=modern
Compression={#Compression}
SolidCompression=yes

[Tasks]
Name: desktopicon; Description: "{cm:CreateDesktopIcon}"

[InstallDelete]
; Another version's or another build's libraries must not stay.
Type: filesandordirs; Name: "{app}\_internal"

[Files]
Source: "{#Bundle}\*"; DestDir: "{app}"; Flags: recursesubdirs ignoreversion

[Icons]
Name: "{autoprograms}\Tensorweld"; Filename: "{app}\tensorweld-window.exe"; Parameters: "open"
Name: "{autodesktop}\Tensorweld"; Filename: "{app}\tensorweld-window.exe"; Parameters: "open"; Tasks: desktopicon

[Registry]
#include Registry

[Run]
Filename: "{app}\tensorweld-window.exe"; Description: "{cm:LaunchProgram,Tensorweld}"; Flags: nowait postinstall skipifsilent
