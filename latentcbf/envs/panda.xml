<!--
A Franka Panda on a table, which each task's model includes. The arm's frames, limits, masses and stiffnesses are those
of MuJoCo Menagerie's Panda (Apache-2.0); its shapes and inertias are approximations.

Collision bits: 1 is the table, and 2 is an object that the fingertips and the palm touch. Geom group 3 is
collision-only and is not rendered.
-->
<mujoco model="panda">
  <compiler angle="radian"/>
  <!-- 16 substeps per 15 Hz control step. With 4, or with Euler integration, grasps slip and candy tunnels. -->
  <option timestep="0.00416666667" integrator="implicitfast" cone="elliptic" impratio="10"
          iterations="20" tolerance="1e-6"/>

  <default>
    <geom contype="0" conaffinity="0" solref=".01 1" rgba=".92 .92 .92 1"/>
    <default class="arm"><joint armature=".1" damping="1"/></default>
    <default class="finger">
      <joint type="slide" axis="0 1 0" range="0 .04" armature=".3" damping="40"/>
      <geom type="box" size=".009 .006 .027" pos="0 .008 .027" rgba=".15 .15 .15 1"/>
    </default>
    <default class="pad">
      <geom group="3" conaffinity="3" priority="2"/>
      <!-- Low torsional friction lets a grasped object rotate between the fingertips. -->
      <default class="tip"><geom size=".008" pos="0 .008 .045" condim="4" friction="1.2 .0005 0"/></default>
    </default>
  </default>

  <worldbody>
    <geom name="table" type="plane" size="3 3 1" contype="1" friction=".4" rgba=".3 .35 .45 1"/>

    <geom name="base" type="box" size=".1 .08 .07" pos="-.03 0 .07"/>
    <body name="link1" pos="0 0 .333" quat="1 0 0 0" gravcomp="1">
      <inertial mass="4.97" pos="0 0 -.05" diaginertia=".02 .02 .01"/>
      <joint name="joint1" class="arm" range="-2.8973 2.8973"/>
      <geom type="capsule" size=".055" fromto="0 0 -.19 0 0 0"/>
      <body name="link2" pos="0 0 0" quat="1 -1 0 0" gravcomp="1">
        <inertial mass="0.65" pos="0 -.03 0" diaginertia=".02 .02 .01"/>
        <joint name="joint2" class="arm" range="-1.7628 1.7628"/>
        <geom type="capsule" size=".055" fromto="0 0 -.05 0 0 .05"/>
        <geom type="capsule" size=".055" fromto="0 0 0 0 -.2 0"/>
        <body name="link3" pos="0 -.316 0" quat="1 1 0 0" gravcomp="1">
          <inertial mass="3.23" pos=".03 .04 -.07" diaginertia=".02 .02 .01"/>
          <joint name="joint3" class="arm" range="-2.8973 2.8973"/>
          <geom type="capsule" size=".055" fromto="0 0 -.11 .0825 0 0"/>
          <body name="link4" pos=".0825 0 0" quat="1 1 0 0" gravcomp="1">
            <inertial mass="3.59" pos="-.05 .1 .03" diaginertia=".02 .02 .01"/>
            <joint name="joint4" class="arm" range="-3.0718 -0.0698"/>
            <geom type="capsule" size=".055" fromto="0 0 0 -.0825 .11 0"/>
            <body name="link5" pos="-.0825 .384 0" quat="1 -1 0 0" gravcomp="1">
              <inertial mass="1.23" pos="0 .04 -.04" diaginertia=".02 .02 .01"/>
              <joint name="joint5" class="arm" range="-2.8973 2.8973"/>
              <geom type="capsule" size=".042" fromto="0 0 -.26 0 .03 0"/>
              <body name="link6" pos="0 0 0" quat="1 1 0 0" gravcomp="1">
                <inertial mass="1.67" pos=".06 -.01 -.01" diaginertia=".02 .02 .01"/>
                <joint name="joint6" class="arm" range="-0.0175 3.7525"/>
                <geom type="capsule" size=".042" fromto="0 0 0 .088 0 0"/>
                <body name="link7" pos=".088 0 0" quat="1 1 0 0" gravcomp="1">
                  <inertial mass="0.74" pos=".01 0 .06" diaginertia=".02 .02 .01"/>
                  <joint name="joint7" class="arm" range="-2.8973 2.8973"/>
                  <geom type="capsule" size=".042" fromto="0 0 -.02 0 0 .07"/>
                  <body name="hand" pos="0 0 .107" quat=".9238795 0 0 -.3826834" gravcomp="1">
                    <inertial mass=".73" pos="-.01 0 .03" diaginertia=".001 .0025 .0017"/>
                    <geom type="box" size=".025 .1 .033" pos="0 0 .03"/>
                    <geom class="pad" type="capsule" size=".025" fromto="0 -.075 .038 0 .075 .038" condim="1"/>
                    <site name="tcp" pos="0 0 .1034" group="4"/>
                    <camera name="wrist" pos="0 .12 .07" xyaxes="1 0 0 0 -.78 -.62" fovy="100"/>
                    <body name="left" pos="0 0 .0584" quat="1 0 0 0" gravcomp="1">
                      <inertial mass=".015" pos="0 0 0" diaginertia="2e-6 2e-6 1e-6"/>
                      <joint name="left" class="finger"/>
                      <geom class="finger"/>
                      <geom class="tip"/>
                    </body>
                    <body name="right" pos="0 0 .0584" quat="0 0 0 1" gravcomp="1">
                      <inertial mass=".015" pos="0 0 0" diaginertia="2e-6 2e-6 1e-6"/>
                      <joint name="right" class="finger"/>
                      <geom class="finger"/>
                      <geom class="tip"/>
                    </body>
                  </body>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <tendon>
    <fixed name="grip"><joint joint="left" coef="1"/><joint joint="right" coef="1"/></fixed>
  </tendon>
  <equality>
    <joint joint1="left" joint2="right" solref=".01 1" solimp=".95 .99 .001"/>
  </equality>
  <actuator>
    <position joint="joint1" kp="4500" kv="180" forcerange="-87 87"/>
    <position joint="joint2" kp="4500" kv="180" forcerange="-87 87"/>
    <position joint="joint3" kp="3500" kv="140" forcerange="-87 87"/>
    <position joint="joint4" kp="3500" kv="140" forcerange="-87 87"/>
    <position joint="joint5" kp="2000" kv="80" forcerange="-12 12"/>
    <position joint="joint6" kp="2000" kv="80" forcerange="-12 12"/>
    <position joint="joint7" kp="2000" kv="80" forcerange="-12 12"/>
    <motor tendon="grip" gear="-6" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
